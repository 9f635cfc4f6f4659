#include "tenfuse/runtime.hpp"

#include "core/counters.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse {
namespace {

std::atomic<bool> tf32_allowed = false;

}  // namespace

Stats stats() {
  return {counters.launches, counters.cpu_fallbacks, counters.compiles, counters.peak_bytes,
          counters.live_bytes};
}

void reset_stats() {
  counters.launches = 0;
  counters.cpu_fallbacks = 0;
  counters.compiles = 0;
  counters.peak_bytes = counters.live_bytes.load();
}

void set_allow_tf32(bool allow) { tf32_allowed = allow; }
bool get_allow_tf32() { return tf32_allowed || current_context().allow_tf32; }

void synchronize(Device device) { backend_for(device).synchronize(); }
void empty_cache(Device device) { backend_for(device).empty_cache(); }

}  // namespace tenfuse
