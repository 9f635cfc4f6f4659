#pragma once

// What the losses over classes share. The classes lie along axis 1, or axis 0 of a vector.

#include "tenfuse/ops/loss.hpp"

namespace tenfuse {

/// For scores `x`, a target of indices and any weights. Returns the number of classes.
int64_t check_classes(const char* op, const char* name, const Tensor& x, const Tensor& target,
                      const Tensor& weight);

Tensor with_classes_last(const Tensor& x);

struct Targets {
  /// With class 0 in place of the ignored ones.
  Tensor classes;
  Tensor is_ignored;
};

Targets targets_of(const char* op, const Tensor& target, int64_t ignore_index);

/// `cross_entropy` for a target of probabilities.
Tensor soft_cross_entropy(const char* op, const Tensor& logits, const Tensor& target,
                          const CrossEntropyOptions& options);

}  // namespace tenfuse
