#pragma once

#include "tenfuse/storage.hpp"

namespace tenfuse {

/// The side of a backend whose work a host framework can capture into a graph. That framework
/// replays it, so the library is not there to upload anything first.
class HostCapture {
 public:
  virtual ~HostCapture() = default;

  /// Whether anybody is capturing the current stream.
  virtual bool is_capturing() = 0;
  /// During a capture: memory that the graph keeps alive, and that is filled now, not on replay.
  virtual Buffer allocate_for_graph(const void* source, int64_t bytes) = 0;
};

}  // namespace tenfuse
