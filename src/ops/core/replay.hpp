#pragma once

#include <functional>
#include <memory>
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

/// Whether a host framework is capturing this thread's work on `device`. It will replay that
/// without the library, so `step_values` cannot serve.
bool is_captured_by_host(Device device);

/// Numbers on a device, for the graph that a host framework is capturing. They live as long as that
/// graph, and keep what is written to them from one replay to the next.
class GraphVariable {
 public:
  GraphVariable(Device device, DType dtype, const std::vector<Scalar>& numbers);

  /// Undefined once the graph is gone.
  Tensor tensor() const;
  /// Uploads as many numbers as at first, on the current stream. False once the graph is gone.
  bool assign(const std::vector<Scalar>& numbers) const;

 private:
  std::weak_ptr<void> memory_;
  Device device_;
  DType dtype_;
  int64_t count_;
};

/// What `draw` returns; or in the second run of a `checkpoint`, what it returned in the first.
Tensor repeatable(const std::function<Tensor()>& draw);
/// Whether this thread is in either run.
bool is_checkpointing();
/// Whether this is such a second run, whose side effects have been had already.
bool is_repeating();

}  // namespace tenfuse
