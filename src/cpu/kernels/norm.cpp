// Layer and RMS normalisation of dense rows, and its gradient.

#include "cpu/kernels/norm.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/norm.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/row-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

/// Two means over a row of `size`. `terms.add(i, first, second)` adds those of the pack at `i`.
template <class P, class Terms>
HWY_INLINE std::array<double, 2> means_of(int64_t size, const Terms& terms) {
  std::array<double, 2> totals = {0, 0};
  for (int64_t i = 0; i < size;) {
    P first = splat<P>(0), second = first;
    for (const int64_t end = std::min(size, i + kStepsPerSum * P::kSize); i < end; i += P::kSize) {
      terms.add(i, first, second);
    }
    totals[0] += sum_of_lanes(first);
    totals[1] += sum_of_lanes(second);
  }
  return {totals[0] / static_cast<double>(size), totals[1] / static_cast<double>(size)};
}

/// The pack at `i` less `origin`, and 0 past the row's end. A half could not be padded with
/// `origin`.
template <class Stored, class P = typename Row<Stored>::P>
HWY_INLINE P offsets_at(const Row<Stored>& row, int64_t i, Computed<Stored> origin) {
  if (HWY_LIKELY(i + P::kSize <= row.size)) return load<P>(row.data + i) - origin;
  Computed<Stored> lanes[P::kSize];
  store(row.read(i, 0) - origin, lanes);
  return load_first<P>(lanes, row.size - i, 0);
}

/// `input - origin`, and its square.
template <class Stored>
struct Moments {
  using P = typename Row<Stored>::P;

  HWY_INLINE void add(int64_t i, P& sum, P& squares) const {
    const P offset = offsets_at(input, i, origin);
    sum = sum + offset;
    squares = fma(offset, offset, squares);
  }

  const Row<Stored>& input;
  Computed<Stored> origin;
};

// The variance is taken about a first estimate of the mean, so that nothing cancels. What that
// estimate lacks, which one number of the compute type could not hold, is subtracted after it.
template <class Stored>
HWY_FLATTEN void forward(const NormRows& rows) {
  using T = Computed<Stored>;
  using P = WidePack<T>;
  const Row<Stored> weight(rows.weight, rows.extent, 0), bias(rows.bias, rows.extent, 0);
  for (int64_t row = 0; row < rows.extent.rows; ++row) {
    const Row<Stored> input(rows.input, rows.extent, row), output(rows.result, rows.extent, row);
    const T origin =
        rows.centered ? static_cast<T>(means_of<P>(input.size, Moments<Stored>{input, 0})[0]) : 0;
    const auto [offset, square] = means_of<P>(input.size, Moments<Stored>{input, origin});
    const double rest = rows.centered ? offset : 0;
    const auto scale =
        static_cast<T>(1 / std::sqrt(std::max(square - rest * rest, 0.0) + rows.eps));
    for (int64_t i = 0; i < input.size; i += P::kSize) {
      input.prefetch(input.next + i);
      P value = (input.read(i, 0) - origin - static_cast<T>(rest)) * scale;
      if (weight.data != nullptr) value = value * weight.read(i, 0);
      if (bias.data != nullptr) value = value + bias.read(i, 0);
      output.write(i, value);
    }
    if (rows.statistics.data == nullptr) continue;
    rows.statistics.row<T>(row)[0] = origin;
    rows.statistics.row<T>(row)[1] = scale;
    rows.statistics.row<T>(row)[2] = static_cast<T>(rest);
  }
}

/// The `g` of a NormBackwardDesc, and its `u` about the origin. Both are 0 past the row's end.
template <class Stored>
struct Slopes {
  using P = typename Row<Stored>::P;

  HWY_INLINE P g(int64_t i) const {
    return weight.data != nullptr ? grad.read(i, 0) * weight.read(i, 0) : grad.read(i, 0);
  }
  HWY_INLINE P u(int64_t i) const { return offsets_at(input, i, origin) * scale; }

  HWY_INLINE void add(int64_t i, P& sum, P& products) const {
    const P slope = g(i);
    sum = sum + slope;
    products = fma(slope, u(i), products);
  }

  Row<Stored> grad, input, weight;
  Computed<Stored> origin, scale;
};

template <class Stored>
HWY_FLATTEN void backward(const NormRows& rows) {
  using T = Computed<Stored>;
  using P = WidePack<T>;
  for (int64_t row = 0; row < rows.extent.rows; ++row) {
    const Slopes<Stored> slopes = {{rows.grad, rows.extent, row},
                                   {rows.input, rows.extent, row},
                                   {rows.weight, rows.extent, 0},
                                   rows.centered ? rows.statistics.row<T>(row)[0] : 0,
                                   rows.statistics.row<T>(row)[1]};
    const Row<Stored> result(rows.result, rows.extent, row);
    const auto [mean_g, mean_gu] = means_of<P>(result.size, slopes);
    // The rest of the mean is the same in every `u`, so it comes off the row's sums.
    const double rest = rows.centered ? rows.statistics.row<T>(row)[2] * slopes.scale : 0;
    const double slope = rows.centered ? mean_gu - rest * mean_g : mean_gu;
    const auto shift = static_cast<T>(rows.centered ? mean_g - rest * slope : 0);
    const auto tilt = static_cast<T>(-slope);
    for (int64_t i = 0; i < result.size; i += P::kSize) {
      result.prefetch(slopes.grad.next + i);
      result.prefetch(slopes.input.next + i);
      result.write(i, fma(slopes.u(i), tilt, slopes.g(i) - shift) * slopes.scale);
    }
  }
}

template <class Stored>
NormKernel kernel_for(bool is_backward) {
  return is_backward ? backward<Stored> : forward<Stored>;
}

NormKernel find_norm_kernel(DType dtype, bool is_backward) {
  if (dtype == DType::Float64) return kernel_for<double>(is_backward);
  if (dtype == DType::Float16) return kernel_for<hwy::float16_t>(is_backward);
  if (dtype == DType::BFloat16) return kernel_for<hwy::bfloat16_t>(is_backward);
  return kernel_for<float>(is_backward);
}

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

NormKernel norm_kernel(DType dtype, bool backward) {
  return TENFUSE_DISPATCH(find_norm_kernel)(dtype, backward);
}

}  // namespace tenfuse::cpu
#endif
