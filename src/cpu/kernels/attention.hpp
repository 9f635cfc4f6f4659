#pragma once

// The loops between attention's GEMMs. Each takes dense rows of scores, a row for each query, whose
// length is a multiple of `kChunk` unless it says otherwise. A hidden score is -inf.

#include "cpu/matrix.hpp"

namespace tenfuse::cpu {

/// The online softmax of some queries: arrays with an element for each.
struct RunningSoftmax {
  float* max;
  /// Of `exp(score - max)`.
  float* sum;
};

/// What backward knows of a query. Its weights are `exp(score - shift) * inverse_sum`.
struct QuerySummary {
  float shift;
  float inverse_sum;
  /// `sum(grad * output) - grad_lse`.
  float delta;
};

struct ScoreGradients {
  Matrix scores;
  /// Positive.
  float scale;
  /// The gradient of the weights, before it is multiplied by `keep_scale`.
  Matrix d_weights;
  float keep_scale;
  /// The derivative of a `score_mod`. It has no data without one.
  Matrix slopes;
  const QuerySummary* queries;
};

/// Weights and the gradients of scores are in the dtype that the kernels were asked for; all else
/// is float32. In float32 they may be written over `scores` and `d_weights`.
struct AttentionKernels {
  /// Takes `scale * scores` into `softmax`, and writes their weights against the new maximum, and
  /// the factor that brings each row's earlier weights to it. `factors` is padded to `kChunk`.
  void (*update_softmax)(const Matrix& scores, float scale, Extent extent, RunningSoftmax softmax,
                         const Matrix& weights, float* factors);
  /// Both results are 0 at a hidden score, whatever the other inputs hold.
  void (*softmax_backward)(const ScoreGradients& inputs, Extent extent, const Matrix& weights,
                           const Matrix& d_scores);
  /// A factor of 0 clears its row, even of NaN. The length is any multiple of a vector's.
  void (*scale_rows)(const Matrix& values, Extent extent, const float* factors);
  /// These two write -inf and 0 where `mask`, of bools, is false. Rows are of any length, and
  /// `drop` takes either dtype.
  void (*hide)(const Matrix& scores, const Matrix& mask, Extent extent);
  void (*drop)(const Matrix& values, const Matrix& mask, Extent extent);
};

/// `weights` is float32 or bfloat16.
const AttentionKernels& attention_kernels(DType weights);

}  // namespace tenfuse::cpu
