#include "distributed/world.hpp"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <mutex>

#include "core/fail.hpp"
#include "distributed/launch.hpp"
#include "ops/core/replay.hpp"

namespace tenfuse::distributed {
namespace {

enum class Agreement : uint8_t { Same, OtherCall, OtherArguments, SomeLeave };

/// Every rank gets the same answer.
Agreement compare(Transport& transport, Collective kind, int64_t digest) {
  const auto number = static_cast<int64_t>(kind);
  // The largest complement is that of the smallest value.
  std::array<int64_t, 4> largest = {number, ~number, digest, ~digest};
  transport.all_reduce(largest.data(), largest.size(), DType::Int64, ReduceOp::Max);
  if (largest[0] != ~largest[1]) {
    return largest[0] == static_cast<int64_t>(Collective::Leave) ? Agreement::SomeLeave
                                                                 : Agreement::OtherCall;
  }
  return largest[2] == ~largest[3] ? Agreement::Same : Agreement::OtherArguments;
}

struct World {
  Transport* transport = connect();
  Place place = transport != nullptr ? transport->place() : Place();
  pid_t process = getpid();
  std::mutex mutex;
  bool has_ended = false;

  bool is_open() const { return !has_ended && transport->is_open(); }
};

World& world();

/// MPI_Finalize waits for all ranks, so one that ends early would hang the others in their next
/// collective. It meets them there instead, and they throw. It then ends without finalizing, which
/// the launcher takes for a failure.
void leave() noexcept {
  try {
    World& own = world();
    const std::unique_lock lock(own.mutex, std::try_to_lock);
    if (!lock || own.process != getpid() || !own.is_open()) return;
    own.has_ended = true;
    if (compare(*own.transport, Collective::Leave, 0) == Agreement::Same) own.transport->close();
  } catch (const Error&) {
    return;
  }
}

World& world() {
  static World* const joined = [] {
    auto* made = new World;
    if (made->transport != nullptr) std::atexit(leave);
    return made;
  }();
  return *joined;
}

}  // namespace

Place place() { return world().place; }

void together(const char* op, Collective kind, int64_t digest,
              const std::function<void(Transport&)>& exchange) {
  World& own = world();
  if (own.place.world_size == 1) return;
  if (is_capturing()) fail<InvalidArgument>(op, "a graph cannot hold it; call it between replays");
  if (own.process != getpid()) fail<BackendUnavailable>(op, "a child of fork is not a rank");
  const std::lock_guard lock(own.mutex);
  switch (own.is_open() ? compare(*own.transport, kind, digest) : Agreement::SomeLeave) {
    case Agreement::Same:
      return exchange(*own.transport);
    case Agreement::OtherCall:
      fail<InvalidArgument>(op, "another rank is in another collective; all need the same order");
    case Agreement::OtherArguments:
      fail<InvalidArgument>(op, "the ranks' shapes, dtypes or other arguments differ");
    case Agreement::SomeLeave:
      own.has_ended = true;
      fail<BackendUnavailable>(op, "a rank has ended");
  }
}

}  // namespace tenfuse::distributed
