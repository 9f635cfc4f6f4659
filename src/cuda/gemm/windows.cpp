#include "cuda/gemm/windows.hpp"

#include <bit>

#include "cuda/rows/lines.hpp"

namespace tenfuse::cuda {
namespace {

// The limits of a tensor map with two spatial axes.
bool suits_im2col(const arguments::WindowAxis& axis) {
  const auto is_corner = [](int64_t corner) { return corner >= -128 && corner <= 127; };
  return axis.size > 0 && axis.stride <= 8 && is_corner(-axis.before) &&
         is_corner(upper_corner(axis)) && (axis.taps.value - 1) * axis.dilation <= 255;
}

}  // namespace

arguments::SmallDivisor make_small_divisor(int64_t value) {
  const auto above = static_cast<uint64_t>(power_of_two_above(value));
  return {static_cast<int>(value), static_cast<unsigned>(((above - value) << 32) / value + 1),
          std::countr_zero(above)};
}

Windows make_windows(const View& images, const Shape& patches, const ConvAxis& rows,
                     const ConvAxis& columns) {
  const int64_t bytes = itemsize(images.dtype);
  const auto step = [&](int axis) {
    return images.shape[axis] > 1 ? images.strides[axis] * bytes : 0;
  };
  const auto axis_of = [&](int axis, const ConvAxis& slide) {
    const int64_t count = patches[1 + axis], taps = patches[3 + axis];
    return arguments::WindowAxis{step(axis),
                                 static_cast<int>(images.shape[axis]),
                                 count > 1 ? static_cast<int>(slide.stride) : 1,
                                 taps > 1 ? static_cast<int>(slide.dilation) : 1,
                                 static_cast<int>(slide.before),
                                 make_small_divisor(count),
                                 make_small_divisor(taps)};
  };
  return {.images = reinterpret_cast<char*>(images.data()),
          .image_step = step(0),
          .channel_step = images.shape[3] > 1 ? step(3) : bytes,
          .count = static_cast<int>(patches[1]),
          .groups = static_cast<int>(patches[0]),
          .rows = axis_of(1, rows),
          .columns = axis_of(2, columns),
          .channels = make_small_divisor(patches[6]),
          .windows = make_small_divisor(patches.range(1, 4).numel())};
}

GemmDesc in_patches(const ImplicitGemmDesc& desc) {
  GemmDesc gemm = desc.gemm;
  const int64_t terms = desc.patches.range(4, 7).numel();
  for (int64_t& stride : (desc.patches_are_b ? gemm.b : gemm.a).strides) stride /= terms;
  return gemm;
}

int64_t pixel_alignment(const Windows& windows) {
  return common_alignment(windows.images,
                          {windows.image_step, windows.rows.step, windows.columns.step});
}

int64_t upper_corner(const arguments::WindowAxis& axis) {
  return int64_t{axis.windows.value - 1} * axis.stride - axis.before - (axis.size - 1);
}

bool has_im2col_map(const Windows& windows) {
  const auto is_stride = [](int64_t size, int64_t step) {
    return size == 1 || (step > 0 && step < int64_t{1} << 40);
  };
  return windows.channels.value * windows.channel_step % 128 == 0 &&
         pixel_alignment(windows) == 16 && is_stride(windows.count, windows.image_step) &&
         is_stride(windows.rows.size, windows.rows.step) &&
         is_stride(windows.columns.size, windows.columns.step) && suits_im2col(windows.rows) &&
         suits_im2col(windows.columns);
}

}  // namespace tenfuse::cuda
