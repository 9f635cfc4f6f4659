#pragma once

// The ops that fold rows, all through rows.wgsl.

#include "webgpu/runner.hpp"

namespace tenfuse::webgpu {

/// The output may be of any dtype of the input's kind.
void reduce(Runner& runner, const ReduceDesc& desc);
void argmax(Runner& runner, const ArgmaxDesc& desc);
void softmax(Runner& runner, const SoftmaxDesc& desc);
void softmax_backward(Runner& runner, const SoftmaxBackwardDesc& desc);
void norm(Runner& runner, const NormDesc& desc);
void norm_backward(Runner& runner, const NormBackwardDesc& desc);

}  // namespace tenfuse::webgpu
