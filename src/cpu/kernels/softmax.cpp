// Softmax and its gradient, along dense rows, down the columns of a tile, or a piece at a time.

#include <algorithm>
#include <cmath>

#include "cpu/kernels/kernels.hpp"
#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/softmax.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/math-inl.hpp"
#include "cpu/kernels/row-inl.hpp"
#include "hwy/contrib/math/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

/// A NaN may be missed here; it spoils the sum all the same.
template <class Stored>
HWY_INLINE Computed<Stored> largest_of(const Row<Stored>& row) {
  using P = typename Row<Stored>::P;
  constexpr auto kLowest = -std::numeric_limits<typename P::Lane>::infinity();
  P largest = splat<P>(kLowest);
  for (int64_t i = 0; i < row.size; i += P::kSize) largest = larger(largest, row.read(i, kLowest));
  auto vector = largest.part[0];
  for (int i = 1; i < P::kParts; ++i) vector = hn::Max(vector, largest.part[i]);
  return hn::ReduceMax(Tag<typename P::Lane>(), vector);
}

/// The sum of `exp(row - shift)`. `keep(i, shifted, power)` sees each step.
template <class Stored, class Keep>
HWY_INLINE double sum_of_powers(const Row<Stored>& row, Computed<Stored> shift, const Keep& keep) {
  using T = Computed<Stored>;
  using P = WidePack<T>;
  double total = 0;
  for (int64_t i = 0; i < row.size;) {
    P sum = splat<P>(0);
    for (const int64_t end = std::min(row.size, i + kStepsPerSum * P::kSize); i < end;
         i += P::kSize) {
      const P shifted = row.read(i, -std::numeric_limits<T>::infinity()) - shift;
      const P power = exp_of_rounded(shifted);
      keep(i, shifted, power);
      sum = sum + power;
    }
    total += sum_of_lanes(sum);
  }
  return total;
}

template <class Stored, bool kLog>
HWY_FLATTEN void forward_along(const Matrix& result, const Arguments& arguments, Extent extent,
                               void* buffer) {
  using T = Computed<Stored>;
  using P = WidePack<T>;
  static_assert(kSoftmaxPadding % P::kSize == 0);
  T* kept = static_cast<T*>(buffer);
  for (int64_t row = 0; row < extent.rows; ++row) {
    const Row<Stored> input(*arguments[0], extent, row), output(result, extent, row);
    const double total = sum_of_powers(input, largest_of(input),
                                       [&](int64_t i, const P& shifted, const P& power) HWY_ATTR {
                                         input.prefetch(input.next + i);
                                         output.prefetch(output.data + i);
                                         store(kLog ? shifted : power, kept + i);
                                       });
    const auto scale = static_cast<T>(kLog ? std::log(total) : 1 / total);
    for (int64_t i = 0; i < input.size; i += P::kSize) {
      output.write(i, kLog ? load<P>(kept + i) - scale : load<P>(kept + i) * scale);
    }
  }
}

template <bool kLog, class P, class Total>
HWY_INLINE P gradient(const P& grad, const P& output, const Total& total) {
  return kLog ? grad - exp_of_rounded(output) * total : output * (grad - total);
}

template <bool kLog, class Stored>
HWY_INLINE double sum_of_gradients(const Row<Stored>& grad, const Row<Stored>& output) {
  using P = WidePack<Computed<Stored>>;
  double total = 0;
  for (int64_t i = 0; i < grad.size;) {
    P sum = splat<P>(0);
    for (const int64_t end = std::min(grad.size, i + kStepsPerSum * P::kSize); i < end;
         i += P::kSize) {
      sum = kLog ? sum + grad.read(i, 0) : fma(grad.read(i, 0), output.read(i, 0), sum);
    }
    total += sum_of_lanes(sum);
  }
  return total;
}

template <class Stored, bool kLog>
HWY_FLATTEN void backward_along(const Matrix& result, const Arguments& arguments, Extent extent,
                                void* /*buffer*/) {
  using T = Computed<Stored>;
  using P = WidePack<T>;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const Row<Stored> grad(*arguments[0], extent, row), output(*arguments[1], extent, row);
    const Row<Stored> target(result, extent, row);
    const double total = sum_of_gradients<kLog>(grad, output);
    for (int64_t i = 0; i < grad.size; i += P::kSize) {
      target.write(i, gradient<kLog>(grad.read(i, 0), output.read(i, 0), static_cast<T>(total)));
    }
  }
}

template <class T>
HWY_FLATTEN void summarize_forward(const Arguments& arguments, Extent extent,
                                   SoftmaxSummary* summaries) {
  using P = WidePack<T>;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const Row<T> input(*arguments[0], extent, row);
    const auto [before, total] = summaries[row];
    const double largest = std::max<double>(before, largest_of(input));
    // A line that is masked so far has a total of 0, and no NaN yet.
    const double shift = largest == -std::numeric_limits<double>::infinity() ? 0 : largest;
    summaries[row] = {largest, total * std::exp(before - shift) +
                                   sum_of_powers(input, static_cast<T>(shift),
                                                 [](int64_t, const P&, const P&) {})};
  }
}

template <class T, bool kLog>
HWY_FLATTEN void finish_forward(const Arguments& arguments, Extent extent,
                                const SoftmaxSummary* summaries) {
  using P = WidePack<T>;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const Row<T> values(*arguments[0], extent, row);
    const auto [largest, total] = summaries[row];
    const auto scale = static_cast<T>(kLog ? std::log(total) : 1 / total);
    for (int64_t i = 0; i < values.size; i += P::kSize) {
      const P shifted = values.read(i, 0) - largest;
      values.write(i, kLog ? shifted - scale : exp_of_rounded(shifted) * scale);
    }
  }
}

template <class T, bool kLog>
HWY_FLATTEN void summarize_backward(const Arguments& arguments, Extent extent,
                                    SoftmaxSummary* summaries) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    summaries[row].total += sum_of_gradients<kLog>(Row<T>(*arguments[0], extent, row),
                                                   Row<T>(*arguments[1], extent, row));
  }
}

template <class T, bool kLog>
HWY_FLATTEN void finish_backward(const Arguments& arguments, Extent extent,
                                 const SoftmaxSummary* summaries) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    const Row<T> grad(*arguments[0], extent, row), output(*arguments[1], extent, row);
    for (int64_t i = 0; i < grad.size; i += WidePack<T>::kSize) {
      grad.write(i, gradient<kLog>(grad.read(i, 0), output.read(i, 0), summaries[row].total));
    }
  }
}

template <class T>
using ColumnPack = Pack<T, HWY_MIN(4, kChunk / kLanes<T>)>;

/// Adds up each lane, with Kahan's compensation between the runs of `kStepsPerSum`.
template <class P>
class ColumnSums {
 public:
  HWY_INLINE ColumnSums() : run_(splat<P>(0)), total_(run_) {}

  HWY_INLINE void add(const P& value, int64_t row) {
    run_ = run_ + value;
    if (row % kStepsPerSum != kStepsPerSum - 1) return;
    const P sum = total_ + run_;
    const P lost = run_ - (sum - total_);
    run_ = where_less(abs(sum), std::numeric_limits<typename P::Lane>::infinity(), lost, 0);
    total_ = sum;
  }
  HWY_INLINE P total() const { return total_ + run_; }

 private:
  P run_;
  P total_;
};

TENFUSE_PACK_FUNCTION(log_of_sum, hn::IfThenElse(hn::Eq(a, a), hn::Log(tag, a), a))

template <class T, bool kLog>
HWY_FLATTEN void forward_down(const Matrix& result, const Arguments& /*arguments*/, Extent extent) {
  using P = ColumnPack<T>;
  for (int64_t column = 0; column < extent.columns; column += P::kSize) {
    const Matrix tile = result.at(0, column);
    P largest = load<P>(tile.row<T>(0));
    for (int64_t row = 1; row < extent.rows; ++row)
      largest = larger(largest, load<P>(tile.row<T>(row)));
    ColumnSums<P> sums;
    for (int64_t row = 0; row < extent.rows; ++row) {
      const P shifted = load<P>(tile.row<T>(row)) - largest;
      const P power = exp_of_rounded(shifted);
      store(kLog ? shifted : power, tile.row<T>(row));
      sums.add(power, row);
    }
    const P scale = kLog ? log_of_sum(sums.total()) : splat<P>(1) / sums.total();
    for (int64_t row = 0; row < extent.rows; ++row) {
      const P kept = load<P>(tile.row<T>(row));
      store(kLog ? kept - scale : kept * scale, tile.row<T>(row));
    }
  }
}

template <class T, bool kLog>
HWY_FLATTEN void backward_down(const Matrix& result, const Arguments& arguments, Extent extent) {
  using P = ColumnPack<T>;
  for (int64_t column = 0; column < extent.columns; column += P::kSize) {
    const Matrix grad = result.at(0, column), output = arguments[1]->at(0, column);
    ColumnSums<P> sums;
    for (int64_t row = 0; row < extent.rows; ++row) {
      const P value = load<P>(grad.row<T>(row));
      sums.add(kLog ? value : value * load<P>(output.row<T>(row)), row);
    }
    const P total = sums.total();
    for (int64_t row = 0; row < extent.rows; ++row) {
      store(gradient<kLog>(load<P>(grad.row<T>(row)), load<P>(output.row<T>(row)), total),
            grad.row<T>(row));
    }
  }
}

template <class Stored, bool kLog>
SoftmaxKernels kernels_for(bool backward) {
  using T = Computed<Stored>;
  if (backward) {
    return {backward_along<Stored, kLog>, backward_down<T, kLog>, summarize_backward<T, kLog>,
            finish_backward<T, kLog>};
  }
  return {forward_along<Stored, kLog>, forward_down<T, kLog>, summarize_forward<T>,
          finish_forward<T, kLog>};
}

template <class Stored>
SoftmaxKernels kernels_for(bool backward, bool log) {
  return log ? kernels_for<Stored, true>(backward) : kernels_for<Stored, false>(backward);
}

SoftmaxKernels find_kernels(DType dtype, bool backward, bool log) {
  if (dtype == DType::Float64) return kernels_for<double>(backward, log);
  if (dtype == DType::Float16) return kernels_for<hwy::float16_t>(backward, log);
  if (dtype == DType::BFloat16) return kernels_for<hwy::bfloat16_t>(backward, log);
  return kernels_for<float>(backward, log);
}

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

SoftmaxKernels softmax_kernels(DType dtype, bool backward, bool log) {
  return TENFUSE_DISPATCH(find_kernels)(dtype, backward, log);
}

}  // namespace tenfuse::cpu
#endif
