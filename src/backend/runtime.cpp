#include "tenfuse/runtime.hpp"

#include "core/counters.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse {
namespace {

std::atomic<bool> tf32_allowed = false;
std::atomic<bool> int8_activations_allowed = false;
std::atomic<bool> batch_invariant = false;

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

void set_allow_int8_activations(bool allow) { int8_activations_allowed = allow; }
bool get_allow_int8_activations() { return int8_activations_allowed; }

void set_batch_invariant(bool on) { batch_invariant = on; }
bool get_batch_invariant() { return batch_invariant; }

void synchronize(Device device) { backend_for(device).synchronize(); }
void empty_cache(Device device) { backend_for(device).empty_cache(); }

}  // namespace tenfuse
