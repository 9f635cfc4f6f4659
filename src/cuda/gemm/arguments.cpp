#include "cuda/gemm/arguments.hpp"

#include <algorithm>
#include <cstring>

#include "core/arithmetic.hpp"

namespace tenfuse::cuda {
namespace {

// One of a matrix's two axes.
struct MapAxis {
  int64_t size;
  int64_t stride;
  int box;
};

TensorMap::Type type_of_width(int64_t bytes) {
  using Type = TensorMap::Type;
  return bytes == 1 ? Type::UInt8 : bytes == 2 ? Type::UInt16 : Type::UInt32;
}

// The swizzle is as wide as a box's lines.
void encode(TensorMap& map, TensorMap::Type type, int64_t element_bytes,
            const GemmArguments& arguments, const GemmArguments::Operand& operand,
            const MapAxis& inner, const MapAxis& outer) {
  std::array<uint64_t, 4> sizes = {static_cast<uint64_t>(inner.size)};
  std::array<uint64_t, 3> strides{};
  const auto set_axis = [&](int axis, int64_t size, int64_t stride) {
    // The stride of an axis with one entry is never used, but is checked.
    const bool single = size == 1 || stride == 0;
    sizes[axis] = single ? 1 : size;
    strides[axis - 1] = single ? round_up(inner.size * element_bytes, 16) : stride * element_bytes;
  };
  set_axis(1, outer.size, outer.stride);
  set_axis(2, arguments.batch_size(1), operand.batch_strides[1]);
  set_axis(3, arguments.batch_size(0), operand.batch_strides[0]);

  using Swizzle = TensorMap::Swizzle;
  const int64_t line_bytes = inner.box * element_bytes;
  const Swizzle swizzle = line_bytes == 128  ? Swizzle::Bytes128
                          : line_bytes == 64 ? Swizzle::Bytes64
                                             : Swizzle::Bytes32;
  const std::array<uint32_t, 4> box = {static_cast<uint32_t>(inner.box),
                                       static_cast<uint32_t>(outer.box), 1, 1};
  static constexpr std::array<uint32_t, 4> kEveryElement = {1, 1, 1, 1};
  check(driver().cuTensorMapEncodeTiled(&map, type, 4, operand.data, sizes.data(), strides.data(),
                                        box.data(), kEveryElement.data(),
                                        TensorMap::Interleave::None, swizzle,
                                        TensorMap::L2Promotion::Bytes128, TensorMap::Fill::Zero),
        "describing a matrix to the tensor memory accelerator");
}

// The boxes of a `SwizzledPanel` (gemm/sm90_pipeline.cuh).
void encode_operand(TensorMap& map, const GemmProblem& problem, const Tiling& tiling,
                    const GemmArguments& arguments, bool is_a) {
  const GemmArguments::Operand operand = arguments.operand(is_a ? 0 : 1);
  const int tile_rows = is_a ? tiling.loaded_rows : tiling.columns;
  const int sharers = is_a ? tiling.cluster_across : tiling.cluster_down;
  const bool k_major = (is_a ? problem.a : problem.b).k_major;
  const int strip_rows = std::min(tile_rows, kStripRows);
  const MapAxis rows{is_a ? problem.m : problem.n, operand.row_stride,
                     k_major ? tile_rows / sharers : strip_rows};
  const int64_t bytes = itemsize(problem.dtype);
  const MapAxis k{problem.k, operand.column_stride,
                  static_cast<int>(128 / bytes) / (k_major ? 1 : sharers)};
  // As TF32 the accelerator rounds a float32, which the tensor cores would truncate.
  const auto type = bytes == 4 ? TensorMap::Type::TFloat32 : type_of_width(bytes);
  encode(map, type, bytes, arguments, operand, k_major ? k : rows, k_major ? rows : k);
}

}  // namespace

GemmArguments::GemmArguments(const Header& header, const Shape& batch, int batch_axes)
    : batch_axes_(batch_axes), real_batch_axes_(static_cast<int>(batch.size())) {
  std::memcpy(words_.data(), &header, sizeof header);
  std::fill_n(&words_[kHeaderWords], batch_axes, 1);
  std::ranges::copy(batch, &words_[kHeaderWords]);
}

int GemmArguments::first_word_of(int operand) const {
  return kHeaderWords + batch_axes_ + operand * (kMatrixWords + batch_axes_);
}

void GemmArguments::add(const void* data, int64_t row_stride, int64_t column_stride,
                        std::span<const int64_t> batch_strides) {
  int64_t* word = &words_[first_word_of(operands_++)];
  *word++ = reinterpret_cast<intptr_t>(data);
  *word++ = row_stride;
  *word++ = column_stride;
  std::fill_n(word, batch_axes_, 0);
  std::ranges::copy(batch_strides, word + real_batch_axes_ - batch_strides.size());
}

void GemmArguments::add(const View& view, bool transposed) {
  // An empty operand, a position and the accumulator have no memory.
  add(view.storage == nullptr ? nullptr : view.data(), view.strides[transposed ? -1 : -2],
      view.strides[transposed ? -2 : -1], {view.strides.begin(), view.strides.end() - 2});
}

GemmArguments::Header GemmArguments::header() const {
  Header header;
  std::memcpy(&header, words_.data(), sizeof header);
  return header;
}

GemmArguments::Operand GemmArguments::operand(int index) const {
  const int64_t* word = &words_[first_word_of(index)];
  return {reinterpret_cast<std::byte*>(word[0]), word[1], word[2],
          std::span(word + kMatrixWords, batch_axes_)};
}

void encode_tensor_maps(const GemmProblem& problem, const Tiling& tiling,
                        const GemmArguments& arguments, TensorMaps& maps) {
  encode_operand(maps[0], problem, tiling, arguments, true);
  encode_operand(maps[1], problem, tiling, arguments, false);
  auto map = maps.begin() + 2;
  int index = 2;
  for (const Slot& slot : problem.epilogue.slots()) {
    const GemmArguments::Operand operand = arguments.operand(index++);
    if (slot.access != Access::Dense) continue;
    const int64_t bytes = itemsize(slot.dtype);
    encode(*map++, type_of_width(bytes), bytes, arguments, operand,
           {problem.n, 1, tiling.chunk_columns}, {problem.m, operand.row_stride, kChunkRows});
  }
}

}  // namespace tenfuse::cuda
