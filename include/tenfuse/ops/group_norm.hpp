#pragma once

// These take a floating `x` of [N, C, ...]. The other tensors are [C], of any floating dtype, or
// are undefined. The result is rounded once. They throw InvalidArgument, ShapeMismatch,
// DTypeMismatch and DeviceMismatch.

#include <cstdint>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `(x - mean) / sqrt(variance + eps) * weight + bias`, with the mean and the biased variance of
/// each sample's `num_groups` runs of channels.
TENFUSE_API Tensor group_norm(const Tensor& x, int64_t num_groups, const Tensor& weight = {},
                              const Tensor& bias = {}, double eps = 1e-5);

/// The mode of `instance_norm`.
struct InstanceNormOptions {
  /// Whether to use each sample's own statistics, or else the running ones.
  bool use_input_stats = true;
  /// The batch's share in the new running statistics.
  double momentum = 0.1;
  double eps = 1e-5;
};

/// `group_norm` with a group for each channel, which needs more than one value. Running statistics
/// move in place towards the batch's average mean and unbiased variance, and get no gradient.
TENFUSE_API Tensor instance_norm(const Tensor& x, const Tensor& running_mean = {},
                                 const Tensor& running_var = {}, const Tensor& weight = {},
                                 const Tensor& bias = {}, const InstanceNormOptions& options = {});

}  // namespace tenfuse
