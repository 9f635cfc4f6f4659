#pragma once

// The loops that read quantized blocks.

#include "cpu/matrix.hpp"
#include "tenfuse/quant_format.hpp"

namespace tenfuse::cpu {

/// The activations that share a scale, and the most whose scales are worked on together.
inline constexpr int64_t kInt8Run = 32;
inline constexpr int64_t kInt8Span = 256;

/// A row as float32 `values`, or in 8 bits. The last two arrays have an entry for each of the
/// weights' groups, and zeros up to a whole span.
struct Activations {
  float* values;
  int8_t* codes;
  float* scales;
  /// Of the group's rounded activations.
  float* sums;
};

/// Dot products of a few rows of activations with each of `count` rows of weights.
struct DotsTile {
  const Activations* rows;
  const std::byte* weights;
  int64_t weight_step;
  int64_t count;
  int64_t depth;
  /// float32, with a row for each of `rows`.
  Matrix result;
};

struct BlockKernels {
  static constexpr int64_t kDotRows = 4;

  void (*dequantize)(const std::byte* blocks, int64_t count, float* values);
  /// For each number of rows.
  void (*multiply[kDotRows])(const DotsTile& tile);
  /// These are null where there are no vectors of bytes.
  void (*round_to_int8)(const float* values, int64_t depth, const Activations& row) = nullptr;
  /// A row's result does not depend on the number of rows.
  void (*multiply_int8[kDotRows])(const DotsTile& tile) = {};
};

const BlockKernels& block_kernels(QuantFormat format);

}  // namespace tenfuse::cpu
