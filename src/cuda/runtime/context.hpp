#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/hardware.hpp"
#include "cuda/runtime/kernel_table.hpp"
#include "tenfuse/device.hpp"

namespace tenfuse::cuda {

struct Launch {
  Dim3 grid{};
  Dim3 block{};
  /// Dynamic shared memory, up to what the GPU allows.
  int64_t shared_bytes = 0;
  /// Blocks in a cluster, along x, for a kernel that does not declare `__cluster_dims__`.
  unsigned cluster = 1;
  /// Lets the kernel start before the one ahead of it has ended, on a GPU that can. It must then
  /// call `wait_for_earlier_kernels` (common/grid.cuh) before it touches global memory.
  bool overlap = false;
};

/// One GPU: its primary context and its loaded kernels. It is never destroyed.
///
/// The backend's methods make it current. `kernel`, `launch` and raw driver calls rely on that, so
/// any other way in, such as `PreparedGemm::run`, starts with a `Context::Scope`.
class Context {
 public:
  /// Makes the context this thread's current one, and then brings back what was.
  class Current {
   public:
    explicit Current(const Context& context) : Current(context.handle_, context.has_peers_) {}
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    friend class Context;
    Current(ContextHandle handle, bool has_peers);

    const Driver& driver_ = driver();
    ContextHandle displaced_ = nullptr;
    bool restores_ = false;
  };

  /// The same, for work on the current stream. Throws InvalidArgument if that is another GPU's.
  class Scope {
   public:
    explicit Scope(const Context& context) : current_(context) {
      if (context.has_peers_) context.check_stream();
    }

   private:
    Current current_;
  };

  /// An unused kernel stays loaded for at least `kernels_outlived` newer ones.
  explicit Context(int index, size_t kernels_outlived = 1024);

  Device device() const { return device_; }
  const Hardware& hardware() const { return hardware_; }

  /// The loaded kernel. The first call for `key` gets a `KernelSource` from `make_source()`, and
  /// takes its cubin from the disk cache or the compiler; other kernels compile meanwhile.
  template <class MakeSource>
  Function kernel(const KernelKey& key, const MakeSource& make_source) {
    return kernels_.find_or_load(key, hardware_, std::cref(make_source));
  }

  /// Launches on the current stream. The driver copies from each argument as many bytes as the
  /// kernel's parameter has, so an array may be longer here than there.
  template <class... Arguments>
  void launch(const Function& function, const Launch& launch, const Arguments&... arguments) const {
    const std::array<const void*, sizeof...(Arguments)> addresses = {&arguments...};
    launch_with(function, launch, addresses.data());
  }

  /// How many clusters of `launch` the GPU holds at once. `launch.cluster` must be set.
  int resident_clusters(const Function& function, const Launch& launch) const;

 private:
  void check_stream() const;
  void launch_with(const Function& function, const Launch& launch,
                   const void* const* arguments) const;

  Device device_;
  Hardware hardware_;
  int gpu_ = 0;
  ContextHandle handle_ = nullptr;
  /// Whether the process sees other GPUs.
  bool has_peers_ = false;
  bool can_overlap_ = false;
  mutable KernelTable kernels_;
};

/// A grid of `blocks` along x. Throws InvalidArgument if no GPU has that many.
Dim3 linear_grid(int64_t blocks);

/// `current_context().stream`.
Stream current_stream();

/// Lets this thread make calls that a stream capture would otherwise forbid, such as allocating.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  const Driver& driver_ = driver();
  CaptureMode mode_ = CaptureMode::Relaxed;
};

}  // namespace tenfuse::cuda
