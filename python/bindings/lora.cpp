// `x @ weightᵀ + bias + factor * (x @ downᵀ) @ upᵀ + residual`. The adapter's update is an operand
// of the base GEMM's epilogue, both ways.

#include "native_layers.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/layer_steps.hpp"
#include "tenfuse/ops/matmul.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::python {
namespace {

enum Input : uint8_t { X, Weight, Bias, Down, Up, Residual };
enum Output : uint8_t { KeptHidden = 1, KeptDown, KeptUp };

/// The adapter's GEMMs, on operands that have the rank as their last axis.
///
/// A float32 adapter of a bfloat16 model still runs on bfloat16 MMAs, with no widened copy of an
/// activation. Each float32 number is held as a high and a low bfloat16, in three parts along the
/// rank: (high, low, high) for a weight, and (high, high, low) for a hidden value. Their product is
/// the numbers' own to 16 bits.
class Adapter {
 public:
  explicit Adapter(const LayerCall& call)
      : factor_(call.settings.number), rank_(call.in[Down].shape()[0]) {
    if (call.in[Down].dtype() != call.in[X].dtype())
      parts_ = reshape(arange(0, 3, 1, {DType::Int32, call.in[X].device()}), {3, 1});
  }

  Tensor weight(const Tensor& w) const {
    static const auto* const split =
        new Epilogue([](Expr value, Expr part) { return high_or_low(value, part == 1); });
    return is_split() ? joined(fused_map(*split, expand_dims(w, 1), parts_)) : w;
  }

  /// `factor * rows @ w`, for a `w` from `weight`.
  Tensor hidden(const Tensor& rows, const Tensor& w) const {
    static const auto* const split = new Epilogue([](Expr a, Expr b, Expr factor, Expr part) {
      return high_or_low((a + b) * factor, part == 2);
    });
    if (!is_split()) return gemm(rows, w, {.alpha = factor_});
    const Tensor both = expand_dims(wide_product(rows, slice(w, 1, 0, 2 * rank_)), 1);
    return joined(fused_map(*split, first(both), second(both), factor_, parts_));
  }

  /// `rowsᵀ @ h` in the adapter's dtype, for an `h` from `hidden`. With `is_transposed`, the
  /// result is laid out as `down` is.
  Tensor gradient(const Tensor& rows, const Tensor& h, bool is_transposed) const {
    if (!is_split()) return is_transposed ? matmul_at(h, rows) : matmul_at(rows, h);
    const Tensor parts = slice(h, 1, rank_, {});
    if (!is_transposed) {
      const Tensor both = wide_product(matrix_transpose(rows), parts);
      return first(both) + second(both);
    }
    const Tensor both = wide_product(matrix_transpose(parts), rows);
    return slice(both, 0, 0, rank_) + slice(both, 0, rank_, {});
  }

 private:
  static Expr high_or_low(const Expr& value, const Expr& is_low) {
    const Expr high = value.astype(DType::BFloat16).astype(DType::Float32);
    return where(is_low, value - high, high).astype(DType::BFloat16);
  }
  static Tensor wide_product(const Tensor& a, const Tensor& b) {
    return gemm(a, b, {.out_dtype = DType::Float32});
  }

  bool is_split() const { return parts_.defined(); }
  Tensor joined(const Tensor& x) const { return reshape(x, {x.shape()[0], 3 * rank_}); }
  Tensor first(const Tensor& x) const { return slice(x, -1, 0, rank_); }
  Tensor second(const Tensor& x) const { return slice(x, -1, rank_, {}); }

  double factor_;
  int64_t rank_;
  /// 0, 1 and 2, as a column.
  Tensor parts_;
};

Tensor flat_rows(const Tensor& x) {
  if (!x.defined()) return x;
  return reshape(x, {x.shape().range(0, x.ndim() - 1).numel(), x.shape()[-1]});
}

std::vector<Tensor> lora_forward(const LayerCall& c) {
  const Adapter adapter(c);
  const Tensor x = flat_rows(c.in[X]);
  const Tensor down = adapter.weight(matrix_transpose(c.in[Down]));
  const Tensor up = adapter.weight(c.in[Up]);
  const Tensor hidden = adapter.hidden(x, down);
  const Tensor y = gemm(x, matrix_transpose(c.in[Weight]),
                        {.beta = 1,
                         .c = matmul_bt(hidden, up),
                         .bias = c.in[Bias],
                         .residual = flat_rows(c.in[Residual])});
  Shape shape = c.in[X].shape();
  shape[-1] = y.shape()[-1];
  if (c.in[Down].dtype() == x.dtype()) return {reshape(y, shape), hidden};
  return {reshape(y, shape), hidden, down, up};
}

std::vector<Tensor> lora_backward(const LayerCall& c) {
  const Adapter adapter(c);
  const bool has_parts = c.out.size() > KeptUp;
  const Tensor x = flat_rows(c.in[X]);
  const Tensor grad = flat_rows(c.grads[0]);
  std::vector<Tensor> d(Residual);
  if (c.wants[Weight] || c.wants[Bias]) {
    const auto base = steps::linear_backward(grad, x, c.in[Weight], {}, {},
                                             {false, c.wants[Weight], c.wants[Bias]}, c.in[Bias]);
    d[Weight] = base.weight;
    d[Bias] = base.bias;
  }
  if (c.wants[Up]) d[Up] = adapter.gradient(grad, c.out[KeptHidden], false);
  if (!c.wants[X] && !c.wants[Down]) return d;
  const Tensor d_hidden = adapter.hidden(grad, has_parts ? c.out[KeptUp] : c.in[Up]);
  if (c.wants[Down]) d[Down] = adapter.gradient(x, d_hidden, true);
  if (c.wants[X]) {
    const Tensor update =
        has_parts ? matmul_bt(d_hidden, c.out[KeptDown]) : matmul(d_hidden, c.in[Down]);
    const GemmOptions terms{.beta = 1, .c = update, .residual = flat_rows(c.earlier)};
    d[X] = reshape(gemm(grad, c.in[Weight], terms), c.in[X].shape());
  }
  return d;
}

Reads lora_reads(const LayerCall& c) {
  return {{c.wants[Weight] || c.wants[Down], c.wants[X], false, true, true}};
}

}  // namespace

const NativeLayer kLora{.name = "lora",
                        .forward = lora_forward,
                        .backward = lora_backward,
                        .reads = lora_reads,
                        .has_residual = true,
                        .accumulates = true};

}  // namespace tenfuse::python
