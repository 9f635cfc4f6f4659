#pragma once

// The seam between the library and the plug-in that links MPI.

#include <cstdint>

#include "tenfuse/dtype.hpp"
#include "tenfuse/scalar_op.hpp"

namespace tenfuse::distributed {

struct Place {
  int64_t rank = 0;
  int64_t local_rank = 0;
  int64_t world_size = 1;
};

/// Collectives in place on host memory, for one thread at a time. A failure throws
/// BackendUnavailable.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual Place place() const = 0;
  /// `dtype` is float32, float64 or int64.
  virtual void all_reduce(void* data, int64_t count, DType dtype, ReduceOp op) = 0;
  virtual void broadcast(void* data, int64_t bytes, int64_t source) = 0;
  /// False once the program has shut down an MPI that it had started itself.
  virtual bool is_open() const = 0;
  /// Every rank calls it, last.
  virtual void close() = 0;
};

/// The plug-in's one symbol, a `Transport* ()` that joins the ranks. Its number changes with this
/// file.
inline constexpr const char* kConnectSymbol = "tenfuse_connect_1";

}  // namespace tenfuse::distributed
