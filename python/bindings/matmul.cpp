// The matmuls with built-in epilogues, and the blocks made of them.

#include "tenfuse/ops/matmul.hpp"
#include "bindings.hpp"
#include "tenfuse/ops/mlp.hpp"

namespace tenfuse::python {
namespace {

Tensor gemm_with(const Tensor& a, const Tensor& b, Scalar alpha, Scalar beta, const Tensor& c,
                 const Tensor& bias, const ActivationFunction& activation, const Tensor& residual,
                 std::optional<DType> out_dtype, const Tensor& out) {
  return gemm(a, b, {alpha, beta, c, bias, activation, residual, out_dtype, out});
}

std::tuple<Tensor, Tensor, Tensor> matmul_gradients(const Tensor& grad, const Tensor& a,
                                                    const Tensor& b, const Tensor& bias,
                                                    const ActivationFunction& activation) {
  const auto [d_a, d_b, d_bias] = matmul_bias_activation_bwd(grad, a, b, bias, activation);
  return {d_a, d_b, d_bias};
}

}  // namespace

void bind_matmul(nb::module_& module) {
  define(module, "matmul", &matmul, "a"_a, "b"_a,
         "`a @ b`, with the array API's rules for vectors and batches. The operands share a\n"
         "dtype, which the result has too; int8 and uint8 give int32, and FP8 gives bfloat16.");
  define(module, "matmul_bt", &matmul_bt, "a"_a, "b"_a, "`a @ b.mT`, with no copy.");
  define(module, "matmul_at", &matmul_at, "a"_a, "b"_a, "`a.mT @ b`, with no copy.");
  define(module, "matmul_bias", &matmul_bias, "a"_a, "b"_a, "bias"_a,
         "`a @ b + bias`, in one kernel.");
  define(module, "matmul_bias_activation", &matmul_bias_activation, "a"_a, "b"_a, "bias"_a,
         "activation"_a,
         "`activation(a @ b + bias)`, in one kernel. `activation` is \"none\", \"relu\", \"gelu\"\n"
         "(the erf form), \"gelu_tanh\", \"silu\", \"sigmoid\" or \"tanh\"; or, here and\n"
         "wherever an activation is taken, a function of one element, as for `fused_map`.");
  define(module, "matmul_bias_residual", &matmul_bias_residual, "a"_a, "b"_a, "bias"_a,
         "residual"_a, "`a @ b + bias + residual`, in one kernel.");
  define(module, "matmul_bias_activation_bwd", &matmul_gradients, "grad"_a, "a"_a, "b"_a, "bias"_a,
         "activation"_a,
         "`(d_a, d_b, d_bias)` of `matmul_bias_activation`, each shaped as its input. It\n"
         "recomputes the pre-activation, with `grad * activation'` as that GEMM's epilogue.");
  define(module, "gemm", &gemm_with, "a"_a, "b"_a, nb::kw_only(), "alpha"_a = 1, "beta"_a = 0,
         "c"_a = nb::none(), "bias"_a = nb::none(), "activation"_a = "none",
         "residual"_a = nb::none(), "out_dtype"_a = nb::none(), "out"_a = nb::none(),
         "`activation(alpha * a @ b + beta * c + bias) + residual` in one kernel, rounded once.\n"
         "With `beta` 0, `c` is not read. A result written to `out` is not differentiable.");
  define(module, "linear", &linear, "x"_a, "weight"_a, "bias"_a = nb::none(),
         "activation"_a = "none", "residual"_a = nb::none(),
         "`activation(x @ weight.T + bias) + residual` in one kernel; `weight` is [N, K].");
  define(module, "mlp", &mlp, "x"_a, "w1"_a, "b1"_a.none(), "w2"_a, "b2"_a.none(), "activation"_a,
         "residual"_a = nb::none(), "recompute"_a = false,
         "`linear(linear(x, w1, b1, activation), w2, b2) + residual`, fused across the layers in\n"
         "backward. With `recompute`, nothing of the hidden size is kept for backward.\n"
         "Weights of a wider dtype than `x` are rounded to it for the call.");
  define(module, "gated_mlp", &gated_mlp, "x"_a, "w_gate"_a, "w_up"_a, "w_down"_a,
         "activation"_a = "silu", "residual"_a = nb::none(), "recompute"_a = false,
         "`linear(activation(linear(x, w_gate)) * linear(x, w_up), w_down) + residual`: SwiGLU,\n"
         "or GeGLU with \"gelu\". With `recompute`, nothing of the hidden size is kept.\n"
         "Weights of a wider dtype than `x` are rounded to it for the call.");
}

}  // namespace tenfuse::python
