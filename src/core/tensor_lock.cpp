// std::shared_mutex would not do: it does not nest, lets a stream of readers starve a writer, and
// stays locked in a child of fork.

#include "core/tensor_lock.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace tenfuse::binding {
namespace {

constexpr std::chrono::microseconds kPause(50);
/// A writer that has waited this long lets new readers in, as an old one may be waiting for them.
constexpr std::chrono::milliseconds kPatience(100);

constinit std::atomic<int> readers = 0;
constinit std::atomic<bool> closed = false;
thread_local int depth = 0;
thread_local bool is_writer = false;

[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
  readers = depth > 0 && !is_writer ? 1 : 0;
  closed = is_writer;
});

void enter() {
  while (true) {
    ++readers;
    if (!closed) return;
    --readers;
    while (closed) std::this_thread::sleep_for(kPause);
  }
}

bool try_to_close() {
  if (closed.exchange(true)) return false;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (readers > 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      closed = false;
      return false;
    }
    std::this_thread::sleep_for(kPause);
  }
  return true;
}

/// A reader gives up its own hold meanwhile, or two of them would wait for each other.
struct Writing {
  Writing() {
    if (depth > 0) --readers;
    while (!try_to_close()) std::this_thread::sleep_for(20 * kPause);
    is_writer = true;
  }
  Writing(const Writing&) = delete;
  Writing& operator=(const Writing&) = delete;
  ~Writing() {
    is_writer = false;
    if (depth > 0) ++readers;
    closed = false;
  }
};

}  // namespace

void begin_using_tensors() {
  if (depth++ == 0 && !is_writer) enter();
}

void end_using_tensors() {
  if (--depth == 0 && !is_writer) --readers;
}

void while_tensors_are_unused(const std::function<void()>& work) {
  if (is_writer) return work();
  const Writing writing;
  work();
}

}  // namespace tenfuse::binding
