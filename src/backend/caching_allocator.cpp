#include "backend/caching_allocator.hpp"

#include <algorithm>
#include <bit>
#include <iterator>
#include <new>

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
  std::optional<Lease> lease = take_cached(size, stream);
  if (!lease) lease = take_fresh(size, stream);
  if (!lease) {
    empty_cache();
    lease = take_fresh(size, stream);
  }
  if (!lease) {
    const std::lock_guard lock(mutex_);
    fail<OutOfMemory>("allocate", source_.device, " has no ", bytes, " bytes free; tenfuse holds ",
                      used_bytes_, " there. Use smaller tensors, or free some");
  }
  return {lease->block->address, [this, lent = *lease](void* /*address*/) { give_back(lent); }};
}

std::optional<CachingAllocator::Lease> CachingAllocator::take_cached(int64_t bytes, void* stream) {
  const std::lock_guard lock(mutex_);
  const auto found = bins_.find({bytes, stream});
  if (found == bins_.end() || found->second.idle.empty()) return std::nullopt;
  cached_bytes_ -= bytes;
  // The block freed last is the likeliest to be in a cache.
  return lend(found->second, found->second.idle);
}

std::optional<CachingAllocator::Lease> CachingAllocator::take_fresh(int64_t bytes, void* stream) {
  void* address = nullptr;
  try {
    address = source_.allocate(bytes);
    if (address == nullptr) return std::nullopt;
    Blocks fresh = {{address, bytes}};
    const std::lock_guard lock(mutex_);
    return lend(bins_[{bytes, stream}], fresh);
  } catch (const std::bad_alloc&) {
    if (address != nullptr) source_.release(address, bytes);
    return std::nullopt;
  }
}

CachingAllocator::Lease CachingAllocator::lend(Bin& bin, Blocks& blocks) {
  const auto block = std::prev(blocks.end());
  bin.used.splice(bin.used.end(), blocks, block);
  used_bytes_ += block->bytes;
  peak_used_bytes_ = std::max(peak_used_bytes_, used_bytes_);
  return {&bin, block};
}

void CachingAllocator::give_back(Lease lease) noexcept {
  const auto [bin, block] = lease;
  std::unique_lock lock(mutex_);
  bin->idle.splice(bin->idle.end(), bin->used, block);
  block->freed_at = ++clock_;
  cached_bytes_ += block->bytes;
  used_bytes_ -= block->bytes;
  const int64_t limit = peak_used_bytes_ + kSlack;
  const bool too_large = cached_bytes_ > limit;
  lock.unlock();
  if (too_large) shrink_to(limit - kSlack / 2);
}

void CachingAllocator::shrink_to(int64_t limit) noexcept {
  Blocks released;
  {
    const std::lock_guard lock(mutex_);
    const auto idle_since = [](const auto& entry) {
      const Blocks& idle = entry.second.idle;
      return idle.empty() ? UINT64_MAX : idle.front().freed_at;
    };
    while (cached_bytes_ > limit) {
      Blocks& idle = std::ranges::min_element(bins_, {}, idle_since)->second.idle;
      cached_bytes_ -= idle.front().bytes;
      released.splice(released.end(), idle, idle.begin());
    }
    std::erase_if(bins_, [](const auto& entry) {
      return entry.second.used.empty() && entry.second.idle.empty();
    });
  }
  for (const Block& block : released) source_.release(block.address, block.bytes);
}

void CachingAllocator::empty_cache() { shrink_to(0); }

int64_t CachingAllocator::cached_bytes() {
  const std::lock_guard lock(mutex_);
  return cached_bytes_;
}

}  // namespace tenfuse
