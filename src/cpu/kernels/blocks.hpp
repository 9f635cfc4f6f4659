#pragma once

// The loops that read quantized blocks.

#include "cpu/matrix.hpp"
#include "tenfuse/quant_format.hpp"

namespace tenfuse::cpu {

/// The activations that share a scale, and the most whose scales are worked on together.
inline constexpr int64_t kInt8Run = 32;
inline constexpr int64_t kInt8Span = 256;

/// A row of activations in 8 bits. The two arrays have an entry for each of the weights' groups,
/// and zeros up to a whole span.
struct Int8Row {
  int8_t* codes;
  float* scales;
  /// Of the group's rounded activations.
  float* sums;
};

/// Dot products of a few rows of activations with each of `count` rows of weights.
struct Int8Tile {
  const Int8Row* rows;
  const std::byte* weights;
  int64_t weight_step;
  int64_t count;
  int64_t depth;
  /// float32, with a row for each of `rows`.
  Matrix result;
};

struct BlockKernels {
  static constexpr int64_t kInt8Rows = 4;

  void (*dequantize)(const std::byte* blocks, int64_t count, float* values);
  /// These are null where there are no vectors of bytes.
  void (*round_to_int8)(const float* values, int64_t depth, const Int8Row& row);
  /// For each number of rows. A row's result does not depend on that.
  void (*multiply_int8[kInt8Rows])(const Int8Tile& tile);
};

const BlockKernels& block_kernels(QuantFormat format);

}  // namespace tenfuse::cpu
