#pragma once

// A half-precision loss is computed and summed in float32, and rounded once.

#include <cstdint>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// How a loss's terms are combined.
enum class Reduction : uint8_t { None, Mean, Sum };

struct CrossEntropyOptions {
  /// A mean divides by the sum of the targets' weights, the ignored ones left out.
  Reduction reduction = Reduction::Mean;
  /// One for each class.
  Tensor weight{};
  /// A target of this value has no loss and no gradient.
  int64_t ignore_index = -100;
  /// The share of each target that is spread evenly over all classes.
  double label_smoothing = 0;
};

/// `-log_softmax(logits)[target]`, with the classes along axis 1 (axis 0 of a vector). `target` is
/// int64 or int32, shaped as `logits` without that axis. Nothing of the size of `logits` is made
/// but their gradient. Throws IndexOutOfRange for a bad class.
TENFUSE_API Tensor cross_entropy(const Tensor& logits, const Tensor& target,
                                 const CrossEntropyOptions& options);
TENFUSE_API Tensor cross_entropy(const Tensor& logits, const Tensor& target,
                                 Reduction reduction = Reduction::Mean);

/// `(x - target)²`. Throws ShapeMismatch unless the two have one shape.
TENFUSE_API Tensor mse_loss(const Tensor& x, const Tensor& target,
                            Reduction reduction = Reduction::Mean);

struct BinaryCrossEntropyOptions {
  Reduction reduction = Reduction::Mean;
  /// These broadcast to the logits. The first scales each term, and the second its positive part.
  Tensor weight{};
  Tensor pos_weight{};
};

/// `-target * log(sigmoid(logits)) - (1 - target) * log(1 - sigmoid(logits))`, with no overflow.
/// Throws ShapeMismatch unless the two have one shape.
TENFUSE_API Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                                    const BinaryCrossEntropyOptions& options = {});

}  // namespace tenfuse
