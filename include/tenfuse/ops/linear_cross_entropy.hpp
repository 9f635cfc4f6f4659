#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "tenfuse/expr.hpp"
#include "tenfuse/ops/loss.hpp"

namespace tenfuse {

struct LinearCrossEntropyOptions {
  /// These have one entry for each class, of any floating dtype.
  Tensor bias{};
  Tensor class_weight{};
  /// These are as for `cross_entropy`.
  Reduction reduction = Reduction::Mean;
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  /// Applied to each logit, as for a soft cap.
  std::function<Expr(const Expr&)> logit_fn{};
  /// Each row that is not ignored adds this times its squared log-sum-exp.
  double z_loss = 0;
  /// The most rows whose logits exist at once. With 0, as many as fit in about 1 GB.
  int64_t chunk_rows = 0;
};

/// The cross-entropy of `logit_fn(linear(x, weight, bias))` over its last axis, without all the
/// logits in memory. `x` is [..., K], `weight` [classes, K], and `target` [...] of int64 or int32.
/// The result is float32, or float64 for float64. Throws IndexOutOfRange for a bad class.
///
/// A mean or a sum that is recorded may compute its gradients at once: use `no_grad` to evaluate.
TENFUSE_API Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& target,
                                        const LinearCrossEntropyOptions& options = {});

/// The same without the tape, for another framework's autograd. `wanted` and the gradients are of
/// `x`, `weight` and the bias.
namespace steps {

/// The loss; a value for each row; and, if forward has made them, the `wanted` gradients for an
/// upstream gradient of 1, that of `x` in its dtype and the others in the loss's.
TENFUSE_API std::vector<Tensor> linear_cross_entropy_forward(
    const Tensor& x, const Tensor& weight, const Tensor& target,
    const LinearCrossEntropyOptions& options, std::array<bool, 3> wanted);

/// `kept` is all that forward gave but the loss. If forward wanted any gradient, it wanted these.
TENFUSE_API std::array<Tensor, 3> linear_cross_entropy_backward(
    const Tensor& grad, const Tensor& x, const Tensor& weight, const Tensor& target,
    const LinearCrossEntropyOptions& options, const std::vector<Tensor>& kept,
    std::array<bool, 3> wanted);

/// Forward should want no gradient for an `x` of more bytes: a second copy of its gradient would
/// pass the bound on memory.
inline constexpr int64_t kMostKeptGradientBytes = 950'000'000;

}  // namespace steps

}  // namespace tenfuse
