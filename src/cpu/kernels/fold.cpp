// Sums, products, extremes and their positions, as plain loops that the compiler vectorises. Floats
// are folded in float64, so that no sum of float32 values needs a tree to stay accurate.

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/kernels/kernels.hpp"
#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/fold.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/math-inl.hpp"
#include "cpu/kernels/row-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

template <class T>
using Total = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;

template <class T>
HWY_INLINE bool is_nan(T value) {
  if constexpr (std::is_floating_point_v<T>) return __builtin_isnan(value);
  return false;
}

template <ReduceOp kOp>
constexpr bool kIsExtreme = kOp == ReduceOp::Max || kOp == ReduceOp::Min;

template <ReduceOp kOp, class T>
HWY_INLINE T combined(T total, T value) {
  if constexpr (kIsExtreme<kOp>) {
    const T extreme = (kOp == ReduceOp::Max ? value > total : value < total) ? value : total;
    return is_nan(value) ? value : extreme;
  } else {
    using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
    const auto a = static_cast<Wrapping>(total), b = static_cast<Wrapping>(value);
    return static_cast<T>(kOp == ReduceOp::Sum ? a + b : a * b);
  }
}

template <ReduceOp kOp, class Wide, class T>
HWY_INLINE void fold_into(Wide* HWY_RESTRICT totals, const T* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) totals[i] = combined<kOp, Wide>(totals[i], values[i]);
}

template <ReduceOp kOp, class T>
void fold_down(const Matrix& values, Extent extent, void* totals) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    fold_into<kOp>(static_cast<Total<T>*>(totals), values.row<T>(row), extent.columns);
  }
}

template <ReduceOp kOp, class T>
void fold_along(const Matrix& values, Extent extent, void* totals) {
  using Wide = std::conditional_t<kIsExtreme<kOp>, T, Total<T>>;
  constexpr int64_t kWidth = 32;
  const int64_t whole = extent.columns / kWidth * kWidth;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const T* line = values.row<T>(row);
    Total<T> total = static_cast<Total<T>*>(totals)[row];
    if (whole > 0) {
      alignas(64) Wide lanes[kWidth];
      for (int64_t i = 0; i < kWidth; ++i) lanes[i] = line[i];
      for (int64_t i = kWidth; i < whole; i += kWidth) fold_into<kOp>(lanes, line + i, kWidth);
      TENFUSE_UNROLL
      for (int64_t half = kWidth / 2; half > 0; half /= 2) {
        for (int64_t i = 0; i < half; ++i) lanes[i] = combined<kOp>(lanes[i], lanes[i + half]);
      }
      total = combined<kOp, Total<T>>(total, lanes[0]);
    }
    for (int64_t i = whole; i < extent.columns; ++i)
      total = combined<kOp, Total<T>>(total, line[i]);
    static_cast<Total<T>*>(totals)[row] = total;
  }
}

/// `total` and `top + log(sum)` as one log-sum-exp. `sum` is of `exp(term - top)`, and means
/// nothing unless `top`, the largest term or NaN, is finite.
double with_terms(double total, double top, double sum) {
  if (!std::isfinite(top)) return combined<ReduceOp::Max>(total, top);
  if (total > top) return total + std::log1p(sum * std::exp(top - total));
  return top + std::log(sum + std::exp(total - top));
}

template <class T>
HWY_FLATTEN void logsumexp_along(const Matrix& values, Extent extent, void* totals) {
  using P = WidePack<T>;
  constexpr T kMasked = -std::numeric_limits<T>::infinity();
  for (int64_t index = 0; index < extent.rows; ++index) {
    double top = kMasked;
    fold_along<ReduceOp::Max, T>(values.at(index, 0), {1, extent.columns}, &top);
    const Row<T> row(values, extent, index);
    double sum = 0;
    for (int64_t i = 0; i < row.size;) {
      P part = splat<P>(0);
      for (const int64_t end = std::min(row.size, i + kStepsPerSum * P::kSize); i < end;
           i += P::kSize) {
        part = part + exp_of_rounded(row.read(i, kMasked) - static_cast<T>(top));
      }
      sum += sum_of_lanes(part);
    }
    double& total = static_cast<double*>(totals)[index];
    total = with_terms(total, top, sum);
  }
}

template <class T>
HWY_FLATTEN void logsumexp_down(const Matrix& values, Extent extent, void* totals) {
  using P = WidePack<T>;
  constexpr T kMasked = -std::numeric_limits<T>::infinity();
  for_each_piece({.extent = extent}, {kStepsPerSum, P::kSize}, [&](const Region& piece) HWY_ATTR {
    const Matrix block = values.at(piece);
    const auto [rows, columns] = piece.extent;
    T tops[P::kSize], sums[P::kSize];
    std::fill_n(tops, P::kSize, kMasked);
    for (int64_t row = 0; row < rows; ++row)
      fold_into<ReduceOp::Max>(tops, block.row<T>(row), columns);
    const P top = load<P>(tops);
    P sum = splat<P>(0);
    for (int64_t row = 0; row < rows; ++row)
      sum = sum + exp_of_rounded(Row<T>(block, piece.extent, row).read(0, kMasked) - top);
    store(sum, sums);
    double* total = static_cast<double*>(totals) + piece.column;
    for (int64_t i = 0; i < columns; ++i) total[i] = with_terms(total[i], tops[i], sums[i]);
  });
}

template <class T>
void argmax_down(const Matrix& values, Extent extent, int64_t first, void* best_values,
                 int64_t* HWY_RESTRICT index) {
  auto* HWY_RESTRICT best = static_cast<Total<T>*>(best_values);
  for (int64_t i = 0; first == 0 && i < extent.columns; ++i) {
    best[i] = values.row<T>(0)[i];
    index[i] = 0;
  }
  for (int64_t row = 0; row < extent.rows; ++row) {
    const T* HWY_RESTRICT line = values.row<T>(row);
    for (int64_t i = 0; i < extent.columns; ++i) {
      const Total<T> value = line[i];
      const bool wins = !(value <= best[i]) & !is_nan(best[i]);
      best[i] = wins ? value : best[i];
      index[i] = wins ? first + row : index[i];
    }
  }
}

template <ReduceOp kOp>
FoldKernels folds_for(DType type) {
  if (type == DType::Float32) return {fold_down<kOp, float>, fold_along<kOp, float>};
  if (type == DType::Float64) return {fold_down<kOp, double>, fold_along<kOp, double>};
  if (type == DType::Int32) return {fold_down<kOp, int32_t>, fold_along<kOp, int32_t>};
  return {fold_down<kOp, int64_t>, fold_along<kOp, int64_t>};
}

FoldKernels find_folds(ReduceOp op, DType type) {
  switch (op) {
    case ReduceOp::Max:
      return folds_for<ReduceOp::Max>(type);
    case ReduceOp::Min:
      return folds_for<ReduceOp::Min>(type);
    case ReduceOp::Prod:
      return folds_for<ReduceOp::Prod>(type);
    case ReduceOp::LogSumExp:
      if (type == DType::Float32) return {logsumexp_down<float>, logsumexp_along<float>};
      return {logsumexp_down<double>, logsumexp_along<double>};
    case ReduceOp::Sum:
      break;
  }
  return folds_for<ReduceOp::Sum>(type);
}

ArgmaxKernel find_argmax(DType type) {
  if (type == DType::Float32) return argmax_down<float>;
  if (type == DType::Float64) return argmax_down<double>;
  return type == DType::Int32 ? argmax_down<int32_t> : argmax_down<int64_t>;
}

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

FoldKernels fold_kernels(ReduceOp op, DType type) { return TENFUSE_DISPATCH(find_folds)(op, type); }

ArgmaxKernel argmax_kernel(DType type) { return TENFUSE_DISPATCH(find_argmax)(type); }

}  // namespace tenfuse::cpu
#endif
