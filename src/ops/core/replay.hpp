#pragma once

#include <functional>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// A tensor of the `count` numbers that `next` returns: the state of an optimizer or a generator,
/// which moves on at each step. Under `capture`, `next` is called before each replay instead of
/// now, and refills the same tensor.
Tensor step_values(Device device, DType dtype, int64_t count,
                   std::function<std::vector<Scalar>()> next);

/// Whether this thread's kernels are being recorded into a graph.
bool is_capturing();
/// Calls `work` now; or under `capture`, in its turn before each replay.
void on_each_run(std::function<void()> work);

/// What `draw` returns; or in the second run of a `checkpoint`, what it returned in the first.
Tensor repeatable(const std::function<Tensor()>& draw);
/// Whether this is such a second run, whose side effects have been had already.
bool is_repeating();

}  // namespace tenfuse
