#pragma once

#include <cstdint>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// How a loss's terms are combined.
enum class Reduction : uint8_t { None, Mean, Sum };

/// `-log_softmax(logits)[target]`, with the classes along axis 1 (axis 0 of a vector). `target` is
/// int64 or int32, shaped as `logits` without that axis. Throws IndexOutOfRange for a bad class.
TENFUSE_API Tensor cross_entropy(const Tensor& logits, const Tensor& target,
                                 Reduction reduction = Reduction::Mean);

}  // namespace tenfuse
