#pragma once

#include <functional>
#include <mutex>

#include "core/bounded_cache.hpp"
#include "webgpu/launch.hpp"
#include "webgpu/queue.hpp"
#include "webgpu/shader.hpp"

namespace tenfuse::webgpu {

/// Memory for the steps within one op.
struct Scratch {
  std::shared_ptr<Storage> storage;
  View view;
};

/// Compiles launches on first use, and queues them.
class Runner {
 public:
  Runner(Device device, const Hardware& hardware, Gpu& gpu, Queue& queue)
      : device_(device), hardware_(hardware), gpu_(gpu), queue_(queue) {}

  const Hardware& hardware() const { return hardware_; }
  /// Contiguous.
  Scratch scratch(DType dtype, const Shape& shape) const;
  /// For [outer, extent, inner], with each line dense, so that a long run of it fits a binding.
  Scratch scratch_lines(DType dtype, const Shape& shape) const;

  /// Runs `describe(box)` over boxes that cover `shape`, in order along each axis. That is one box,
  /// unless an operand spans more than a binding can: then boxes are halved until each fits, and
  /// cut only at multiples of `granules` (1 for each axis, if it is empty).
  void run(const Shape& shape, const Shape& granules,
           const std::function<Launch(const Box&)>& describe);

  /// A kernel's source, and which of its bindings it may write.
  using Code = std::pair<std::string, std::vector<bool>>;
  /// For a kernel that no Launch describes. `code` is called if `key` is new.
  std::shared_ptr<const Pipeline> pipeline(std::string key, const std::function<Code()>& code);
  Queue& queue() { return queue_; }

 private:
  void run_box(const Box& box, const Shape& granules,
               const std::function<Launch(const Box&)>& describe);
  /// By how much a launch is too large; 0 if it fits.
  int64_t excess(const Launch& launch, const Box& box) const;
  void dispatch(const Launch& launch);

  Device device_;
  Hardware hardware_;
  Gpu& gpu_;
  Queue& queue_;
  std::mutex mutex_;
  /// WebGPU itself keeps a pipeline until the kernels that use it have run.
  BoundedCache<Pipeline> pipelines_{1024};
};

/// The most elements along `axis` that leave half a binding for the other axes. No granule may be
/// longer.
int64_t longest_run(const View& view, int64_t axis, const Hardware& hardware);

}  // namespace tenfuse::webgpu
