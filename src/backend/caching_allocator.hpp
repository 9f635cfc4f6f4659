#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "core/fork_safe_mutex.hpp"
#include "tenfuse/storage.hpp"

namespace tenfuse {

/// Keeps freed blocks for the next request of their size class, because fresh memory is slow: page
/// faults on the CPU, a synchronising call on a GPU. A block is reused only on the stream that it
/// was allocated for, which orders its uses without any event.
///
/// The cache is emptied when the system refuses a block, and never grows past the most that was in
/// use at once, plus some slack. An allocator must outlive its buffers.
///
/// Freeing a buffer allocates nothing, since it must work when memory has run out.
class CachingAllocator {
 public:
  struct Source {
    /// For the message of OutOfMemory: "cpu", "cuda:0".
    std::string device;
    /// Null if there is no memory.
    std::function<void*(int64_t bytes)> allocate;
    /// Must not throw. Kernels that were launched before may still be using the block.
    std::function<void(void* block, int64_t bytes)> release;
    /// Size classes are not rounded past this.
    int64_t largest_block = INT64_MAX;
  };

  explicit CachingAllocator(Source source) : source_(std::move(source)) {}
  ~CachingAllocator() { empty_cache(); }

  /// A block of `size_class(bytes)`. Throws OutOfMemory.
  Buffer allocate(int64_t bytes, void* stream = nullptr);
  void empty_cache();
  int64_t cached_bytes();

  /// `bytes` rounded up by at most an eighth, and to a multiple of 256.
  static int64_t size_class(int64_t bytes);

 private:
  struct Block {
    void* address;
    int64_t bytes;
    uint64_t freed_at = 0;
  };
  using Blocks = std::list<Block>;

  /// A block keeps one list node for life, which is spliced from one list to the other.
  struct Bin {
    Blocks used;
    /// In the order in which they were freed.
    Blocks idle;
  };

  struct Lease {
    Bin* bin;
    Blocks::iterator block;
  };

  std::optional<Lease> take_cached(int64_t bytes, void* stream);
  std::optional<Lease> take_fresh(int64_t bytes, void* stream);
  /// Moves the last of `blocks` into use. The mutex must be held.
  Lease lend(Bin& bin, Blocks& blocks);
  void give_back(Lease lease) noexcept;
  /// Releases the blocks that have been idle longest, until at most `limit` bytes are cached.
  void shrink_to(int64_t limit) noexcept;

  Source source_;
  ForkSafeMutex mutex_;
  /// By size and stream.
  std::map<std::pair<int64_t, void*>, Bin> bins_;
  int64_t cached_bytes_ = 0;
  int64_t used_bytes_ = 0;
  int64_t peak_used_bytes_ = 0;
  uint64_t clock_ = 0;
};

}  // namespace tenfuse
