#include "tenfuse/ops/matmul.hpp"

#include <algorithm>

#include "autograd/tape.hpp"
#include "ops/core/apply_gemm.hpp"
#include "ops/fused/builtin_epilogue.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

Tensor builtin_gemm(const char* op, const Tensor& a, const Tensor& b, const GemmOptions& options) {
  const ProgramCall call = builtin_call(op, a, b, options);
  const Tensor& out = options.out;
  if (!out.defined()) return apply_call(call)[0];
  check_same_shape(op, "out", out, call.shape);
  check_same_dtype(op, "out", out, call.program.outputs()[0].dtype);
  common_device(op, {a, out});
  if (call.tracked() != 0 || autograd::is_tracked(out)) {
    fail<InvalidArgument>(
        op, "a result written to out has no gradient; leave out unset, or use no_grad");
  }
  write_gemm(call, out);
  return out;
}

/// A vector is its own transpose.
Tensor transposed(const Tensor& x) { return x.ndim() < 2 ? x : matrix_transpose(x); }

/// Both operands must be as long along `axis`. The error has their shapes as the caller gave them.
void check_summed_axis(const char* op, const Tensor& a, const Tensor& b, int64_t axis) {
  check_defined(op, {a, b});
  if (a.ndim() == 0 || b.ndim() == 0) return;
  const auto length = [&](const Tensor& x) { return x.shape()[std::max(axis, -x.ndim())]; };
  if (length(a) == length(b)) return;
  const char* unit = b.ndim() == 1 ? " elements" : axis == -1 ? " columns" : " rows";
  fail<ShapeMismatch>(op, "inner sizes differ: a is ", a.shape(), ", b is ", b.shape(),
                      "; b needs ", length(a), unit);
}

}  // namespace

Tensor gemm(const Tensor& a, const Tensor& b, const GemmOptions& options) {
  return builtin_gemm("gemm", a, b, options);
}

Tensor matmul(const Tensor& a, const Tensor& b) { return builtin_gemm("matmul", a, b, {}); }

Tensor matmul_bt(const Tensor& a, const Tensor& b) {
  check_summed_axis("matmul_bt", a, b, -1);
  return builtin_gemm("matmul_bt", a, transposed(b), {});
}

Tensor matmul_at(const Tensor& a, const Tensor& b) {
  check_summed_axis("matmul_at", a, b, -2);
  return builtin_gemm("matmul_at", transposed(a), b, {});
}

Tensor matmul_bias(const Tensor& a, const Tensor& b, const Tensor& bias) {
  return builtin_gemm("matmul_bias", a, b, {.bias = bias});
}

Tensor matmul_bias_activation(const Tensor& a, const Tensor& b, const Tensor& bias,
                              const ActivationFunction& activation) {
  return builtin_gemm("matmul_bias_activation", a, b, {.bias = bias, .activation = activation});
}

Tensor matmul_bias_residual(const Tensor& a, const Tensor& b, const Tensor& bias,
                            const Tensor& residual) {
  return builtin_gemm("matmul_bias_residual", a, b, {.bias = bias, .residual = residual});
}

MatmulGradients matmul_bias_activation_bwd(const Tensor& grad, const Tensor& a, const Tensor& b,
                                           const Tensor& bias,
                                           const ActivationFunction& activation) {
  constexpr const char* kOp = "matmul_bias_activation_bwd";
  check_defined(kOp, {grad, bias});
  check_floating(kOp, a);
  const ProgramCall call = builtin_call(kOp, a, b, {.bias = bias, .activation = activation});
  const int d_bias = BuiltinEpilogue::Bias;
  // No output was saved, so the derivative reads the accumulator and the bias.
  const autograd::Gradients d =
      backward(call, {.forward = call.program, .operands = bit(d_bias)}, {}, {grad},
               bit(call.a_index()) | bit(call.b_index()) | bit(d_bias),
               {a, b, BackwardGemm::Gives::Accumulator});
  return {d[call.a_index()], d[call.b_index()], d[d_bias]};
}

}  // namespace tenfuse
