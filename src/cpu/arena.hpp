#pragma once

#include "cpu/matrix.hpp"
#include "cpu/scratch.hpp"

namespace tenfuse::cpu {

/// The step for rows of `bytes`: an odd number of lines, so that they fall into different sets of
/// the cache.
constexpr int64_t staggered_step(int64_t bytes) {
  return (ceil_div(bytes, kCacheLine) | 1) * kCacheLine;
}

/// Deals out a slice of scratch memory. With none, it only counts the bytes.
class Arena {
 public:
  explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T = std::byte>
  T* take(int64_t count) {
    std::byte* start = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up(count * int64_t{sizeof(T)}, kCacheLine);
    return reinterpret_cast<T*>(start);
  }

  /// Dense rows, padded to whole cache lines.
  Matrix take_matrix(DType dtype, Extent extent) {
    const int64_t step = staggered_step(extent.columns * itemsize(dtype));
    return {take(extent.rows * step), dtype, step, itemsize(dtype)};
  }

  int64_t used() const { return used_; }

 private:
  std::byte* memory_;
  int64_t used_ = 0;
};

/// The scratch memory that a `Buffers(arguments..., arena)` takes.
template <class Buffers, class... Arguments>
int64_t arena_bytes(const Arguments&... arguments) {
  Arena counter;
  [[maybe_unused]] const Buffers buffers(arguments..., counter);
  return counter.used();
}

}  // namespace tenfuse::cpu
