#include "backend/caching_allocator.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace tenfuse {
namespace {

constexpr int64_t kSlack = int64_t{64} << 20;
constexpr int64_t kSmallestStep = 256;
constexpr int64_t kLargestRounded = int64_t{1} << 62;

}  // namespace

int64_t CachingAllocator::size_class(int64_t bytes) {
  if (bytes > kLargestRounded) return bytes;
  const auto eighth = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8);
  return round_up(bytes, std::max(eighth, kSmallestStep));
}

Buffer CachingAllocator::allocate(int64_t bytes, void* stream) {
  const int64_t size = std::max(bytes, std::min(size_class(bytes), source_.largest_block));
  void* block = take_cached(size, stream);
  if (block == nullptr) {
    block = source_.allocate(size);
    if (block == nullptr) {
      empty_cache();
      block = source_.allocate(size);
    }
    const std::lock_guard lock(mutex_);
    if (block == nullptr) {
      fail<OutOfMemory>("allocate", source_.device, " has no ", bytes,
                        " bytes free; tenfuse holds ", used_bytes_,
                        " there. Use smaller tensors, or free some");
    }
    used_bytes_ += size;
    peak_used_bytes_ = std::max(peak_used_bytes_, used_bytes_);
  }
  return {block, [this, size, stream](void* freed) { give_back(freed, size, stream); }};
}

void* CachingAllocator::take_cached(int64_t bytes, void* stream) {
  const std::lock_guard lock(mutex_);
  const auto bin = bins_.find({bytes, stream});
  if (bin == bins_.end() || bin->second.empty()) return nullptr;
  // The block freed last is the likeliest to be in a cache.
  void* block = bin->second.back().block;
  bin->second.pop_back();
  cached_bytes_ -= bytes;
  used_bytes_ += bytes;
  peak_used_bytes_ = std::max(peak_used_bytes_, used_bytes_);
  return block;
}

void CachingAllocator::give_back(void* block, int64_t bytes, void* stream) {
  std::unique_lock lock(mutex_);
  bins_[{bytes, stream}].push_back({block, bytes, ++clock_});
  cached_bytes_ += bytes;
  used_bytes_ -= bytes;
  const int64_t limit = peak_used_bytes_ + kSlack;
  const bool too_large = cached_bytes_ > limit;
  lock.unlock();
  if (too_large) shrink_to(limit - kSlack / 2);
}

void CachingAllocator::shrink_to(int64_t limit) {
  std::vector<Cached> blocks;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [key, bin] : bins_) blocks.insert(blocks.end(), bin.begin(), bin.end());
    std::ranges::sort(blocks, {}, &Cached::freed_at);
    size_t count = 0;
    while (cached_bytes_ > limit) cached_bytes_ -= blocks[count++].bytes;
    blocks.resize(count);
    const uint64_t newest = blocks.empty() ? 0 : blocks.back().freed_at;
    for (auto& [key, bin] : bins_) {
      std::erase_if(bin, [&](const Cached& cached) { return cached.freed_at <= newest; });
    }
    std::erase_if(bins_, [](const auto& entry) { return entry.second.empty(); });
  }
  for (const Cached& cached : blocks) source_.release(cached.block, cached.bytes);
}

void CachingAllocator::empty_cache() { shrink_to(0); }

int64_t CachingAllocator::cached_bytes() {
  const std::lock_guard lock(mutex_);
  return cached_bytes_;
}

}  // namespace tenfuse
