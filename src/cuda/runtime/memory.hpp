#pragma once

#include <atomic>

#include "backend/caching_allocator.hpp"
#include "cuda/runtime/context.hpp"

namespace tenfuse::cuda {

/// One GPU's memory. It is never destroyed.
class DeviceMemory {
 public:
  explicit DeviceMemory(const Context& context);

  /// For the current stream. While a host framework captures that, the graph also holds the block,
  /// so that it is there for every replay.
  Buffer allocate(int64_t bytes);
  /// As in `HostCapture`.
  Buffer allocate_for_graph(const Context& context, const void* source, int64_t bytes);
  void empty_cache();

 private:
  struct Hold {
    DeviceMemory* memory;
    Buffer buffer;
    Hold* next = nullptr;
  };

  void hold_for(GraphHandle graph, const Buffer& buffer);
  void drop_expired_holds();

  CachingAllocator allocator_;
  /// The holds of graphs that have been destroyed.
  std::atomic<Hold*> expired_ = nullptr;
};

// These rely on the device's context being current, and throw InvalidArgument during a capture.

/// Does not wait for the stream, unless the driver reads `source` in place.
void copy_to_device(const void* source, void* target, int64_t bytes);
void copy_to_host(const void* source, void* target, int64_t bytes);
void wait_for_stream();

}  // namespace tenfuse::cuda
