#pragma once

// Losses whose input is log-probabilities, such as `log_softmax` gives.

#include <cstdint>

#include "tenfuse/ops/loss.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// These mean what they do in CrossEntropyOptions.
struct NllLossOptions {
  Reduction reduction = Reduction::Mean;
  Tensor weight{};
  int64_t ignore_index = -100;
};

/// `-x[target]`, with the shapes and errors of `cross_entropy` for a target of classes.
TENFUSE_API Tensor nll_loss(const Tensor& x, const Tensor& target,
                            const NllLossOptions& options = {});

struct KlDivOptions {
  Reduction reduction = Reduction::Mean;
  /// A mean divides by the size of the first axis alone, which gives the mean divergence.
  bool batch_mean = false;
  /// Whether `target` holds logarithms too.
  bool log_target = false;
};

/// `target * (log(target) - x)`, for floating tensors that broadcast. Where the probability is 0,
/// so are the term and its gradients.
TENFUSE_API Tensor kl_div(const Tensor& x, const Tensor& target, const KlDivOptions& options = {});

}  // namespace tenfuse
