#include "cuda/gemm/arguments.hpp"

#include <algorithm>
#include <cstring>

#include "cuda/runtime/tensor_map.hpp"

namespace tenfuse::cuda {
namespace {

void encode(TensorMap& map, int64_t element_bytes, const GemmArguments& arguments,
            const GemmArguments::Operand& operand, const TensorMapAxis& inner,
            const TensorMapAxis& outer, bool is_ragged, bool round_to_tf32 = false) {
  if (is_ragged) {
    // See `ragged_coordinates` (gemm/sm90_tile.cuh).
    constexpr int64_t kLines = int64_t{1} << 30;
    constexpr int64_t kWraps = int64_t{1} << 34;
    return encode_tensor_map(map, operand.data, element_bytes,
                             {inner,
                              {kLines, outer.stride, outer.box},
                              {kLines + 1, outer.stride},
                              {kLines + 1, kWraps - outer.stride}},
                             round_to_tf32);
  }
  const auto batch = [&](int axis) {
    return TensorMapAxis{arguments.batch_size(axis), operand.batch_strides[axis]};
  };
  encode_tensor_map(map, operand.data, element_bytes, {inner, outer, batch(1), batch(0)},
                    round_to_tf32);
}

void encode_patches(TensorMap& map, const Windows& windows, int lines) {
  const int64_t bytes = windows.channel_step;
  const auto axis = [&](const arguments::WindowAxis& each) {
    return Im2colAxis{each.size, each.step / bytes, each.stride, -each.before,
                      static_cast<int>(upper_corner(each))};
  };
  encode_im2col_map(map, windows.images, bytes, int64_t{windows.groups} * windows.channels.value,
                    {axis(windows.columns), axis(windows.rows),
                     Im2colAxis{windows.count, windows.image_step / bytes}},
                    lines);
}

// The boxes of a `SwizzledPanel` (gemm/sm90_pipeline.cuh).
void encode_operand(TensorMap& map, const GemmProblem& problem, const Tiling& tiling,
                    const GemmArguments& arguments, const Windows& windows, bool is_a) {
  const GemmArguments::Operand operand = arguments.operand(is_a ? 0 : 1);
  const GemmArguments::Header header = arguments.header();
  const int tile_rows = is_a ? tiling.loaded_rows : tiling.columns;
  const int sharers = is_a ? tiling.cluster_across : tiling.cluster_down;
  const bool k_major = (is_a ? problem.a : problem.b).k_major;
  const int strip_rows = std::min(tile_rows, kStripRows);
  const TensorMapAxis rows{is_a ? header.m : header.n, operand.row_stride,
                           k_major ? tile_rows / sharers : strip_rows};
  const int64_t bytes = itemsize(problem.dtype);
  const TensorMapAxis k{header.k, operand.column_stride,
                        static_cast<int>(128 / bytes) / (k_major ? 1 : sharers)};
  if (problem.patches == (is_a ? Patches::A : Patches::B))
    return encode_patches(map, windows, k_major ? rows.box : k.box);
  encode(map, bytes, arguments, operand, k_major ? k : rows, k_major ? rows : k,
         problem.grouped == GroupedAxis::K, bytes == 4);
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

void encode_map_of_a(const GemmProblem& problem, const Tiling& tiling,
                     const GemmArguments& arguments, TensorMap& map) {
  encode_operand(map, problem, tiling, arguments, {}, true);
}

void encode_tensor_maps(const GemmProblem& problem, const Tiling& tiling,
                        const GemmArguments& arguments, TensorMaps& maps, const Windows& windows) {
  encode_operand(maps[0], problem, tiling, arguments, windows, true);
  encode_operand(maps[1], problem, tiling, arguments, windows, false);
  auto map = maps.begin() + 2;
  int index = 2;
  for (const Slot& slot : problem.epilogue.slots()) {
    const bool is_output = index - 2 >= problem.epilogue.input_count;
    const GemmArguments::Operand operand = arguments.operand(index++);
    if (slot.access != Access::Dense) continue;
    const int64_t bytes = itemsize(slot.dtype);
    encode(*map++, bytes, arguments, operand, {problem.n, 1, tiling.chunk_columns},
           {arguments.header().m, operand.row_stride, kChunkRows},
           is_output && problem.grouped == GroupedAxis::M);
  }
}

}  // namespace tenfuse::cuda
