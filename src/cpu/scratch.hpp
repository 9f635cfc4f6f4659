#pragma once

#include <cstddef>
#include <memory>

#include "core/arithmetic.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cpu {

inline constexpr int64_t kCacheLine = 64;

/// Temporary memory in equal slices that share no cache line, such as one for each worker.
class Scratch {
 public:
  Scratch() = default;
  Scratch(int64_t slices, int64_t bytes_each) : slice_bytes_(round_up(bytes_each, kCacheLine)) {
    if (slices * slice_bytes_ > 0) storage_ = allocate_storage(Device{}, slices * slice_bytes_);
  }

  std::byte* operator[](int64_t slice) const {
    return storage_ ? static_cast<std::byte*>(storage_->handle()) + slice * slice_bytes_ : nullptr;
  }

 private:
  int64_t slice_bytes_ = 0;
  std::shared_ptr<Storage> storage_;
};

}  // namespace tenfuse::cpu
