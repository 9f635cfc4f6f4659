#pragma once

// An accumulator machine for float32 arithmetic. Its accumulator is a strip of a row, held in
// vector registers, so a step of an expression costs neither a loop of its own nor a store.

#include <span>

#include "cpu/matrix.hpp"

namespace tenfuse::cpu {

inline constexpr int64_t kStrip = 64;

/// Calls `X(name, value)` for each op. `a` is the accumulator, which becomes `value`, and `x` and
/// `y` are the strips of the step's streams; `place` is where `x` lies. Every result is rounded.
#define TENFUSE_EACH_STRIP_OP(X)                \
  X(Load, x)                                    \
  X(Sum, x + y)                                 \
  X(Difference, x - y)                          \
  X(Product, multiply(x, y))                    \
  X(Store, (store(a, place), a))                \
  X(Accumulate, (store(x + a, place), a))       \
  X(AddProduct, a + x * y)                      \
  X(Add, a + x)                                 \
  X(Multiply, multiply(a, x))                   \
  X(Subtract, a - x)                            \
  X(SubtractFrom, x - a)                        \
  X(Divide, a / x)                              \
  X(DivideInto, x / a)                          \
  X(Maximum, unless_nan(at_least(a, x), x))     \
  X(MaximumWith, unless_nan(at_least(x, a), a)) \
  X(Minimum, unless_nan(at_most(a, x), x))      \
  X(MinimumWith, unless_nan(at_most(x, a), a))  \
  X(Square, multiply(a, a))                     \
  X(Negative, negative(a))                      \
  X(Abs, abs(a))                                \
  X(Relu, at_least(a, 0))                       \
  X(Sqrt, sqrt(a))

struct StripStep {
#define TENFUSE_NAME(name, value) name,
  enum class Op : uint8_t { TENFUSE_EACH_STRIP_OP(TENFUSE_NAME) End };
#undef TENFUSE_NAME

  Op op;
  uint8_t x = 0;
  uint8_t y = 0;
};

/// Where the strips of one operand lie.
struct StripStream {
  std::byte* data;
  int64_t row_step;
  /// All ones if it moves along a row; 0 if one strip serves the whole row.
  int64_t column_mask;
};

/// Before each row, `strip` is filled with that row's element of `column`.
struct StripFill {
  Matrix column;
  float* strip;
};

/// Runs `steps`, up to the `End`, on each strip of `extent`, which is not empty.
using StripKernel = void (*)(const StripStep* steps, const StripStream* streams,
                             std::span<const StripFill> fills, Extent extent);
/// For just these ops. Null without vector registers.
StripKernel strip_kernel(std::span<const StripStep> steps);

}  // namespace tenfuse::cpu
