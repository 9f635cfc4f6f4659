#include "cuda/runtime/tensor_map.hpp"

#include "core/arithmetic.hpp"

namespace tenfuse::cuda {

void encode_tensor_map(TensorMap& map, void* data, int64_t element_bytes,
                       const std::array<TensorMapAxis, 4>& axes, bool round_to_tf32) {
  std::array<uint64_t, 4> sizes = {static_cast<uint64_t>(axes[0].size)};
  std::array<uint64_t, 3> strides{};
  std::array<uint32_t, 4> box = {static_cast<uint32_t>(axes[0].box)};
  for (size_t i = 1; i < axes.size(); ++i) {
    // The stride of an axis with one entry is never used, but is checked.
    const bool single = axes[i].size == 1 || axes[i].stride == 0;
    sizes[i] = single ? 1 : axes[i].size;
    strides[i - 1] =
        single ? round_up(axes[0].size * element_bytes, 16) : axes[i].stride * element_bytes;
    box[i] = axes[i].box;
  }

  using Type = TensorMap::Type;
  using Swizzle = TensorMap::Swizzle;
  const Type type = element_bytes == 1   ? Type::UInt8
                    : element_bytes == 2 ? Type::UInt16
                    : round_to_tf32      ? Type::TFloat32
                                         : Type::UInt32;
  const int64_t line_bytes = axes[0].box * element_bytes;
  const Swizzle swizzle = line_bytes == 128  ? Swizzle::Bytes128
                          : line_bytes == 64 ? Swizzle::Bytes64
                                             : Swizzle::Bytes32;
  static constexpr std::array<uint32_t, 4> kEveryElement = {1, 1, 1, 1};
  check(
      driver().cuTensorMapEncodeTiled(&map, type, 4, data, sizes.data(), strides.data(), box.data(),
                                      kEveryElement.data(), TensorMap::Interleave::None, swizzle,
                                      TensorMap::L2Promotion::Bytes128, TensorMap::Fill::Zero),
      "encoding a tensor map");
}

void encode_im2col_map(TensorMap& map, void* data, int64_t element_bytes, int64_t channels,
                       const std::array<Im2colAxis, 3>& axes, int windows) {
  std::array<uint64_t, 4> sizes = {static_cast<uint64_t>(channels)};
  std::array<uint64_t, 3> strides{};
  std::array<uint32_t, 4> steps = {1};
  for (size_t i = 0; i < axes.size(); ++i) {
    sizes[i + 1] = axes[i].size;
    strides[i] = (axes[i].size == 1 ? channels : axes[i].stride) * element_bytes;
    steps[i + 1] = axes[i].step;
  }
  const std::array lower = {axes[0].lower, axes[1].lower}, upper = {axes[0].upper, axes[1].upper};
  check(driver().cuTensorMapEncodeIm2col(
            &map, element_bytes == 2 ? TensorMap::Type::UInt16 : TensorMap::Type::TFloat32, 4, data,
            sizes.data(), strides.data(), lower.data(), upper.data(), 128 / element_bytes, windows,
            steps.data(), TensorMap::Interleave::None, TensorMap::Swizzle::Bytes128,
            TensorMap::L2Promotion::Bytes128, TensorMap::Fill::Zero),
        "encoding an im2col tensor map");
}

}  // namespace tenfuse::cuda
