#pragma once

#include <cstdint>

#include "tenfuse/shape.hpp"

namespace tenfuse {

/// The sizes of `a @ b`.
struct MatmulPlan {
  /// The broadcast batch axes, and their product.
  Shape batch_shape{};
  int64_t batch = 1;
  /// A vector counts as one row of `a`, or one column of `b`.
  int64_t m = 0;
  int64_t k = 0;
  int64_t n = 0;
  /// Per batch axis, in elements of a contiguous operand; 0 where the operand is broadcast.
  Strides a_batch_strides{};
  Strides b_batch_strides{};
  /// Without the axes that vectors lack.
  Shape out_shape{};
};

/// Throws ShapeMismatch or BroadcastIncompatible, in the name of `op`.
TENFUSE_API MatmulPlan plan_matmul(const Shape& shape_a, const Shape& shape_b,
                                   const char* op = "matmul");

}  // namespace tenfuse
