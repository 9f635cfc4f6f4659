#pragma once

// Each GEMM here is one kernel, epilogue included, for any strides; a backend may first pack a
// copy of an operand. `a` is [..., M, K] and `b` is [..., K, N], with the array API's rules for
// vectors and batches. They share a dtype, which the result has too; int8 and uint8 give int32, and
// FP8 gives bfloat16. A bias, `c` or a residual broadcasts to the result, and may be of another
// dtype, but not floating where that is an integer. They throw ShapeMismatch,
// BroadcastIncompatible, DTypeMismatch and DeviceMismatch.

#include <optional>

#include "tenfuse/ops/activation.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

struct GemmOptions {
  Scalar alpha = 1;
  /// With 0, `c` is not read.
  Scalar beta = 0;
  Tensor c{};
  /// [N].
  Tensor bias{};
  ActivationFunction activation{};
  Tensor residual{};
  /// An integer GEMM needs a floating one for any activation but ReLU.
  std::optional<DType> out_dtype{};
  /// Where to write the result, which is then not differentiable. It may overlap any operand.
  Tensor out{};
};

/// `activation(alpha * a @ b + beta * c + bias) + residual`, rounded once.
TENFUSE_API Tensor gemm(const Tensor& a, const Tensor& b, const GemmOptions& options = {});

/// `a @ b`.
TENFUSE_API Tensor matmul(const Tensor& a, const Tensor& b);
/// `a @ bᵀ`, with no copy.
TENFUSE_API Tensor matmul_bt(const Tensor& a, const Tensor& b);
/// `aᵀ @ b`, with no copy.
TENFUSE_API Tensor matmul_at(const Tensor& a, const Tensor& b);
/// `a @ b + bias`.
TENFUSE_API Tensor matmul_bias(const Tensor& a, const Tensor& b, const Tensor& bias);
/// `activation(a @ b + bias)`.
TENFUSE_API Tensor matmul_bias_activation(const Tensor& a, const Tensor& b, const Tensor& bias,
                                          const ActivationFunction& activation);
/// `a @ b + bias + residual`.
TENFUSE_API Tensor matmul_bias_residual(const Tensor& a, const Tensor& b, const Tensor& bias,
                                        const Tensor& residual);

/// Each is shaped as its input.
struct MatmulGradients {
  Tensor d_a;
  Tensor d_b;
  Tensor d_bias;
};

/// The gradients of `matmul_bias_activation`. It recomputes the pre-activation, with
/// `grad * activation'` as that GEMM's epilogue.
TENFUSE_API MatmulGradients matmul_bias_activation_bwd(const Tensor& grad, const Tensor& a,
                                                       const Tensor& b, const Tensor& bias,
                                                       const ActivationFunction& activation);

/// `activation(x @ weightᵀ + bias) + residual`, where `weight` is [N, K] as in PyTorch.
TENFUSE_API Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                          const ActivationFunction& activation = Activation::None,
                          const Tensor& residual = {});

}  // namespace tenfuse
