#pragma once

// The arguments of `norm_gradients`. The host includes this file too.

namespace tenfuse::cuda::arguments {

// Rows that a block has in flight.
constexpr int kNormRows = 2;

// Rows whose elements are neighbours. The stride is in bytes.
struct DenseRows {
  char* data;
  long long stride;
};

struct NormGradientArguments {
  long long rows;
  int extent;
  int rows_per_block;
  DenseRows grad;
  DenseRows input;
  DenseRows addend;
  DenseRows result;
  DenseRows statistics;
  // Null if there is none.
  char* weight;
  // A row of sums for each block, in the compute type.
  DenseRows d_weight;
  DenseRows d_bias;
};

}  // namespace tenfuse::cuda::arguments
