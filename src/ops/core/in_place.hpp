#pragma once

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// A copy that refuses writes, outside the graph. Broadcast axes stay broadcast.
Tensor snapshot(const Tensor& x);

/// Throws InvalidArgument unless an op in place on `target` can be recorded without any other
/// holder of its values missing the update or its gradient.
void check_recordable_in_place(const char* op, const Tensor& target);
/// Makes `target` the recorded `result` of such an op. The handle of an intermediate result is
/// rebound; a leaf is written in place, and every handle to it follows.
void record_in_place(Tensor& target, const Tensor& result);

}  // namespace tenfuse
