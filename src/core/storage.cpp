#include "tenfuse/storage.hpp"

#include "core/counters.hpp"

namespace tenfuse {

Storage::Storage(Device device, Buffer buffer, int64_t bytes, Kind kind)
    : buffer_(std::move(buffer)), bytes_(bytes), device_(device), kind_(kind) {
  if (kind_ != Kind::Owned) return;
  const int64_t live = counters.live_bytes += bytes_;
  int64_t peak = counters.peak_bytes.load();
  while (peak < live && !counters.peak_bytes.compare_exchange_weak(peak, live)) {
  }
}

Storage::~Storage() {
  if (kind_ == Kind::Owned) counters.live_bytes -= bytes_;
}

}  // namespace tenfuse
