#include "tenfuse/storage.hpp"

#include "core/counters.hpp"
#include "core/fail.hpp"

namespace tenfuse {

Storage::Storage(Device device, Buffer buffer, int64_t bytes, Kind kind)
    : buffer_(std::move(buffer)), bytes_(bytes), device_(device), kind_(kind) {
  if (kind_ != Kind::Owned) return;
  const int64_t live = counters.live_bytes += bytes_;
  int64_t peak = counters.peak_bytes.load();
  while (peak < live && !counters.peak_bytes.compare_exchange_weak(peak, live)) {
  }
}

Storage::Storage(Blocks blocks, int64_t bytes)
    : Storage(blocks.storage->device(), nullptr, bytes, Kind::ReadOnly) {
  blocks_ = std::make_unique<const Blocks>(std::move(blocks));
}

void Storage::refuse_handle() {
  fail<DTypeMismatch>("tensor", "it is quantized, and this op takes no such tensor; dequantize it");
}

Storage::~Storage() {
  if (kind_ == Kind::Owned) counters.live_bytes -= bytes_;
}

}  // namespace tenfuse
