#include "cpu/kernels/attention.hpp"

#include <algorithm>
#include <limits>

#include "cpu/kernels/kernels.hpp"
#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/attention.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

using Wide = WidePack<float>;
using Narrow = Pack<float, 1>;

constexpr float kHidden = -std::numeric_limits<float>::infinity();
/// A weight below e^-64 is 0. Smaller ones add nothing to a sum that holds a 1, and their products
/// would be subnormal, which makes a multiply-add a hundred times slower.
constexpr float kLeastExponent = -64;

/// Calls `visit(pack, column)` along a row, with an empty pack that gives the type.
template <class Visit>
HWY_INLINE void for_each_pack(int64_t columns, const Visit& visit) {
  int64_t column = 0;
  for (; column + Wide::kSize <= columns; column += Wide::kSize) visit(Wide(), column);
  for (; column < columns; column += Narrow::kSize) visit(Narrow(), column);
}

template <class P>
HWY_INLINE P weight_of(const P& exponent) {
  return where_less(exponent, kLeastExponent, 0, single_exp2(exponent, std::numbers::log2e));
}

/// A NaN may be missed here; it spoils the sum all the same.
HWY_INLINE float largest_of(const float* scores, int64_t columns) {
  Vector<float> largest = hn::Set(Tag<float>(), kHidden);
  for_each_pack(columns, [&]<class P>(const P&, int64_t column) HWY_ATTR {
    P pack = load<P>(scores + column);
    TENFUSE_UNROLL
    for (int i = 1; i < P::kParts; ++i) pack.part[0] = hn::Max(pack.part[0], pack.part[i]);
    largest = hn::Max(largest, pack.part[0]);
  });
  return hn::ReduceMax(Tag<float>(), largest);
}

// A score is scaled and rounded before the maximum is taken off. A fused multiply-add would leave
// the largest score's rounding error in its exponent, and that overflows when scores are huge.

template <class Weight>
HWY_FLATTEN void update_softmax(const Matrix& scores, float scale, Extent extent,
                                RunningSoftmax softmax, const Matrix& weights, float* factors) {
  // Three passes, so that no row waits for the latency of its own reductions.
  for (int64_t row = 0; row < extent.rows; ++row) {
    const float before = softmax.max[row];
    const float after =
        std::max(before, largest_of(scores.row<float>(row), extent.columns) * scale);
    softmax.max[row] = after;
    factors[row] = after == kHidden ? kHidden : before - after;
  }
  for (int64_t row = 0; row < extent.rows; row += Narrow::kSize) {
    store(weight_of(load<Narrow>(factors + row)), factors + row);
  }
  for (int64_t row = 0; row < extent.rows; ++row) {
    const float* source = scores.row<float>(row);
    auto* target = weights.row<Weight>(row);
    const float shift = softmax.max[row] == kHidden ? 0 : softmax.max[row];
    Vector<float> sum = hn::Zero(Tag<float>());
    for_each_pack(extent.columns, [&]<class P>(const P&, int64_t column) HWY_ATTR {
      P pack = weight_of(load<P>(source + column) * scale - shift);
      store(pack, target + column);
      // In the order of the keys, so that hidden ones after a query's last change no bit.
      TENFUSE_UNROLL
      for (int i = 0; i < P::kParts; ++i) sum = hn::Add(sum, pack.part[i]);
    });
    softmax.sum[row] = softmax.sum[row] * factors[row] + hn::ReduceSum(Tag<float>(), sum);
  }
}

template <class Weight>
HWY_FLATTEN void softmax_backward(const ScoreGradients& inputs, Extent extent,
                                  const Matrix& weights, const Matrix& d_scores) {
  const float scale = inputs.scale, keep_scale = inputs.keep_scale;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const QuerySummary query = inputs.queries[row];
    const float* scores = inputs.scores.row<float>(row);
    const float* d_weights = inputs.d_weights.row<float>(row);
    const float* slopes = inputs.slopes.data == nullptr ? nullptr : inputs.slopes.row<float>(row);
    auto* weight_row = weights.row<Weight>(row);
    auto* d_score_row = d_scores.row<Weight>(row);
    for_each_pack(extent.columns, [&]<class P>(const P&, int64_t column) HWY_ATTR {
      const P exponent = load<P>(scores + column) * scale - query.shift;
      const P weight = single_exp2(exponent, std::numbers::log2e) * query.inverse_sum;
      P d_score = fma(load<P>(d_weights + column), keep_scale, -query.delta);
      if (slopes != nullptr) d_score = d_score * load<P>(slopes + column);
      const P kept = where_less(exponent, kLeastExponent, 0, weight);
      store(kept, weight_row + column);
      store(where_less(exponent, kLeastExponent, 0, d_score * kept), d_score_row + column);
    });
  }
}

HWY_FLATTEN void scale_rows(const Matrix& values, Extent extent, const float* factors) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    const float factor = factors[row];
    if (factor == 1) continue;
    auto* data = values.row<float>(row);
    for_each_pack(extent.columns, [&]<class P>(const P&, int64_t column) HWY_ATTR {
      store(factor == 0 ? splat<P>(0) : load<P>(data + column) * factor, data + column);
    });
  }
}

template <class T>
void fill_where_false(const Matrix& values, const Matrix& mask, Extent extent, T filler) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    T* HWY_RESTRICT data = values.row<T>(row);
    const uint8_t* HWY_RESTRICT keeps = mask.row<uint8_t>(row);
    for (int64_t i = 0; i < extent.columns; ++i) {
      const T value = data[i];
      data[i] = keeps[i] != 0 ? value : filler;
    }
  }
}

void hide(const Matrix& scores, const Matrix& mask, Extent extent) {
  fill_where_false(scores, mask, extent, kHidden);
}

void drop(const Matrix& values, const Matrix& mask, Extent extent) {
  if (values.dtype == DType::Float32) return fill_where_false(values, mask, extent, 0.f);
  fill_where_false(values, mask, extent, uint16_t{0});
}

template <class Weight>
constexpr AttentionKernels kKernels = {update_softmax<Weight>, softmax_backward<Weight>, scale_rows,
                                       hide, drop};

const AttentionKernels& find_kernels(DType weights) {
  return weights == DType::BFloat16 ? kKernels<hwy::bfloat16_t> : kKernels<float>;
}

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

const AttentionKernels& attention_kernels(DType weights) {
  return TENFUSE_DISPATCH(find_kernels)(weights);
}

}  // namespace tenfuse::cpu
#endif
