#pragma once

// An accumulator machine for float32 arithmetic. Its accumulator is a strip of a row, held in
// vector registers, so a step of an expression costs neither a loop of its own nor a store.

#include <span>

#include "cpu/matrix.hpp"

namespace tenfuse::cpu {

inline constexpr int64_t kStrip = 64;

struct StripStep {
  /// `a` is the accumulator, and `x` and `y` are the strips of the step's streams.
  enum class Op : uint8_t {
    Load,
    // Of `x` and `y`.
    Sum,
    Difference,
    Product,
    Store,
    /// `x += a`.
    Accumulate,
    /// `a += x * y`, with both results rounded.
    AddProduct,
    Add,
    Multiply,
    // Each is followed by its mirror, which takes `x` as the first argument.
    Subtract,
    SubtractFrom,
    Divide,
    DivideInto,
    Maximum,
    MaximumWith,
    Minimum,
    MinimumWith,
    Square,
    Negative,
    Abs,
    Relu,
    Sqrt,
    End,
  };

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
