#include "tenfuse/ops/matmul.hpp"

#include <algorithm>

#include "autograd/tape.hpp"
#include "expr/op_table.hpp"
#include "ops/core/apply_gemm.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/fused/builtin_epilogue.hpp"
#include "ops/fused/weight.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

Tensor run_gemm(const char* op, const Tensor& a, const Tensor& b, const GemmOptions& options) {
  const BuiltinEpilogue epilogue(op, a, b, options);
  if (!options.out.defined()) return apply_gemm(op, a, b, *epilogue.formula, epilogue.operands)[0];
  if (autograd::any_tracked({a, b, options.c, options.bias, options.residual, options.out})) {
    fail<InvalidArgument>(
        op, "a result written to out has no gradient; leave out unset, or use no_grad");
  }
  write_gemm(op, a, b, *epilogue.formula, epilogue.operands, options.out);
  return options.out;
}

/// A vector is its own transpose.
Tensor transposed(const Tensor& x) { return x.ndim() < 2 ? x : matrix_transpose(x); }

/// Both factors must be as long along `axis`. The error has their shapes as the caller gave them.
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
  return run_gemm("gemm", a, b, options);
}

Tensor matmul(const Tensor& a, const Tensor& b) { return run_gemm("matmul", a, b, {}); }

Tensor matmul_bt(const Tensor& a, const Tensor& b) {
  check_summed_axis("matmul_bt", a, b, -1);
  return run_gemm("matmul_bt", a, transposed(b), {});
}

Tensor matmul_at(const Tensor& a, const Tensor& b) {
  check_summed_axis("matmul_at", a, b, -2);
  return run_gemm("matmul_at", transposed(a), b, {});
}

Tensor matmul_bias(const Tensor& a, const Tensor& b, const Tensor& bias) {
  return run_gemm("matmul_bias", a, b, {.bias = bias});
}

Tensor matmul_bias_activation(const Tensor& a, const Tensor& b, const Tensor& bias,
                              Activation activation) {
  return run_gemm("matmul_bias_activation", a, b, {.bias = bias, .activation = activation});
}

Tensor matmul_bias_residual(const Tensor& a, const Tensor& b, const Tensor& bias,
                            const Tensor& residual) {
  return run_gemm("matmul_bias_residual", a, b, {.bias = bias, .residual = residual});
}

MatmulGradients matmul_bias_activation_bwd(const Tensor& grad, const Tensor& a, const Tensor& b,
                                           const Tensor& bias, Activation activation) {
  constexpr const char* kOp = "matmul_bias_activation_bwd";
  check_defined(kOp, {grad, bias});
  const Shape shape = check_matmul(kOp, a, b);
  check_floating(kOp, a);
  check_same_shape(kOp, "grad", grad, shape);
  check_same_dtype(kOp, "grad", grad, a.dtype());
  check_broadcasts(kOp, "bias", bias, shape);
  common_device(kOp, {a, grad, bias});

  const auto make = [](Activation activation, DType dtype) {
    const auto [acc, bias, grad] = operands<3>();
    const Expr z = acc + bias;
    return Result{activation_gradient(activation, grad, z, activate(activation, z)), dtype};
  };
  const Tensor d_z =
      activation == Activation::None
          ? grad
          : apply_gemm(kOp, a, b, cached_formula(make, activation, a.dtype()), {bias, grad})[0];
  const auto [d_a, d_b] = product_gradients(d_z, a, b, true, true);
  return {d_a, d_b, sum_to(d_z, bias.shape()).astype(bias.dtype())};
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, Activation activation,
              const Tensor& residual) {
  return run_gemm("linear", x, weight_as_factor("linear", "weight", x, weight),
                  {.bias = bias, .activation = activation, .residual = residual});
}

}  // namespace tenfuse
