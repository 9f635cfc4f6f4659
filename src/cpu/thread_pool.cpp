#include "cpu/thread_pool.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "core/fail.hpp"
#include "platform/environment.hpp"
#include "platform/processor.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/runtime.hpp"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace tenfuse {
namespace cpu {
namespace {

constexpr int kMaxThreads = 1024;
/// Long enough to bridge the gap between two calls from Python.
constexpr std::chrono::microseconds kSpinTime{300};
/// A microsecond or two. A short task is done sooner by an owner that is just coming, and has its
/// data in its cache.
constexpr int kPausesBeforeTakingOver = 32;

/// Spins until `ready()`, for at most `kSpinTime`. It keeps offering the core to other threads,
/// because another library's pool may need it, or the very thread that is awaited.
template <class Ready>
bool spin_until(const Ready& ready) {
  std::optional<std::chrono::steady_clock::time_point> deadline;
  while (true) {
    for (int spin = 0; spin < 64; ++spin) {
      if (ready()) return true;
      platform::pause();
    }
    const auto now = std::chrono::steady_clock::now();
    if (!deadline) deadline = now + kSpinTime;
    if (now > *deadline) return false;
    std::this_thread::yield();
  }
}

/// Lets one thread wait for a condition on atomics: spinning at first, then asleep.
class Waiter {
 public:
  template <class Ready>
  void wait_until(const Ready& ready) {
    if (spin_until(ready)) return;
    std::unique_lock lock(mutex_);
    asleep_ = true;
    woken_.wait(lock, ready);
    asleep_ = false;
  }

  /// Call after making the condition true.
  void wake() {
    if (!asleep_) return;
    { const std::lock_guard lock(mutex_); }
    woken_.notify_one();
  }

 private:
  std::atomic<bool> asleep_ = false;
  std::mutex mutex_;
  std::condition_variable woken_;
};

/// Runs one job at a time, on the caller (worker 0) and on helper threads.
///
/// A job is offered to helpers, and withdrawn from those that have not come by the time that its
/// tasks are gone: the caller never waits for a thread that is asleep or has lost its core.
class ThreadPool {
 public:
  /// False if the pool is in use.
  bool try_run(int64_t tasks, int workers, detail::TaskFunction function, const void* body) {
    if (in_use_.exchange(true, std::memory_order_acquire)) return false;
    job_ = {function, body, start_workers(workers), platform::float_controls()};
    offer_job(tasks);
    work(0);
    await_helpers();
    failed_.store(false, std::memory_order_relaxed);
    const std::exception_ptr error = std::exchange(error_, nullptr);
    in_use_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    return true;
  }

 private:
  enum class State : uint8_t { Idle, Offered, Working };

  struct Job {
    detail::TaskFunction function;
    const void* body;
    int workers;
    uint64_t float_controls;
  };

  /// Its parts are written at different times, by different threads, so each has its own lines.
  struct Worker {
    alignas(128) std::atomic<State> state = State::Idle;
    /// Its own run of tasks, which tends to be the data that its cache holds from the last job.
    alignas(128) std::atomic<int64_t> next_task = 0;
    int64_t end_task = 0;
    alignas(128) Waiter waiter;

    bool has_tasks() const { return next_task.load(std::memory_order_relaxed) < end_task; }
  };

  /// Returns how many there are, which is fewer if the system refuses a thread.
  int start_workers(int count) {
    try {
      for (; started_ < count; ++started_) {
        workers_[started_] = std::make_unique<Worker>();
        std::thread([this, index = started_] { serve(index); }).detach();
      }
    } catch (const std::exception&) {
      return started_;
    }
    return count;
  }

  void offer_job(int64_t tasks) {
    for (int index = 0; index < job_.workers; ++index) {
      workers_[index]->next_task.store(tasks * index / job_.workers, std::memory_order_relaxed);
      workers_[index]->end_task = tasks * (index + 1) / job_.workers;
    }
    // Only the last store waits for its cache line. A helper is offered the job before the one that
    // wakes it.
    for (int index = job_.workers - 1; index > 1; --index)
      workers_[index]->state.store(State::Offered, std::memory_order_release);
    if (job_.workers > 1) workers_[1]->state = State::Offered;
  }

  void await_helpers() {
    for (int index = 1; index < job_.workers; ++index) {
      std::atomic<State>& state = workers_[index]->state;
      State offered = State::Offered;
      if (state == offered && state.compare_exchange_strong(offered, State::Idle)) continue;
      workers_[0]->waiter.wait_until([&] { return state == State::Idle; });
    }
  }

  [[noreturn]] void serve(int index) {
    Worker& self = *workers_[index];
    while (true) {
      self.waiter.wait_until([&] { return self.state == State::Offered; });
      State offered = State::Offered;
      if (!self.state.compare_exchange_strong(offered, State::Working)) continue;
      platform::set_float_controls(job_.float_controls);
      work(index);
      self.state = State::Idle;
      workers_[0]->waiter.wake();
    }
  }

  void work(int index) {
    // Waking a thread is a system call, so they wake one another, in a tree.
    for (int child = 3 * index + 1; child <= 3 * index + 3 && child < job_.workers; ++child) {
      workers_[child]->waiter.wake();
    }
    try {
      take_tasks(*workers_[index], index);
      int patience = kPausesBeforeTakingOver;
      for (int step = 1; step < job_.workers; ++step) {
        Worker& owner = *workers_[(index + step) % job_.workers];
        for (; patience > 0 && owner.has_tasks(); --patience) platform::pause();
        take_tasks(owner, index);
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void take_tasks(Worker& owner, int index) const {
    while (owner.has_tasks()) {
      const int64_t task = owner.next_task.fetch_add(1, std::memory_order_relaxed);
      if (task < owner.end_task) job_.function(job_.body, task, index);
    }
  }

  alignas(128) std::atomic<bool> in_use_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
  Job job_{};
  int started_ = 1;
  alignas(128) std::array<std::unique_ptr<Worker>, kMaxThreads> workers_ = {
      std::make_unique<Worker>()};
};

/// Never destroyed, since its threads outlive `main`. The child of a `fork` has none of them, so it
/// abandons the pool and makes another.
constinit std::atomic<ThreadPool*> current_pool = nullptr;
constinit std::atomic<bool> handles_fork = false;
/// 0 until it is set or first needed.
constinit std::atomic<int> thread_count = 0;

ThreadPool& pool() {
  ThreadPool* existing = current_pool.load(std::memory_order_acquire);
  if (existing != nullptr) return *existing;
  if (!handles_fork.exchange(true)) platform::call_in_child_of_fork([] { current_pool = nullptr; });
  auto fresh = std::make_unique<ThreadPool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

/// Tells ThreadSanitizer of an order that it cannot see, because a host's code makes it.
struct HostOrder {
#ifdef __SANITIZE_THREAD__
  void release() { __tsan_release(this); }
  void acquire() { __tsan_acquire(this); }
#else
  void release() {}
  void acquire() {}
#endif
};

/// A job for a host framework's threads, of which any number may come.
struct HostedJob {
  int64_t tasks;
  int workers;
  detail::TaskFunction function;
  const void* body;
  uint64_t float_controls = platform::float_controls();
  std::atomic<int> next_worker = 0;
  std::atomic<int64_t> next_task = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error{};
  HostOrder start{};
  HostOrder end{};

  static void work(void* data) {
    HostedJob& job = *static_cast<HostedJob*>(data);
    job.start.acquire();
    if (const int worker = job.next_worker++; worker < job.workers) job.take_tasks(worker);
    job.end.release();
  }

  void take_tasks(int worker) {
    const uint64_t own_controls = platform::float_controls();
    platform::set_float_controls(float_controls);
    try {
      for (int64_t task = next_task++; task < tasks; task = next_task++) {
        function(body, task, worker);
      }
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
    platform::set_float_controls(own_controls);
  }
};

int default_thread_count() {
  constexpr const char* kVariable = "TENFUSE_NUM_THREADS";
  const std::optional<std::string> text = platform::environment_variable(kVariable);
  if (!text) return std::min(platform::usable_processors(), kMaxThreads);
  int count = 0;
  const char* end = text->data() + text->size();
  if (std::from_chars(text->data(), end, count).ptr != end || count < 1 || count > kMaxThreads) {
    fail<InvalidArgument>(kVariable, "got '", *text, "'; use a whole number from 1 to ",
                          kMaxThreads);
  }
  return count;
}

}  // namespace

int workers_for(double cycles, int64_t tasks) {
  if (cycles < 2 * kCyclesPerShare) return 1;
  const auto most = static_cast<double>(std::min<int64_t>(tasks, get_num_threads()));
  return static_cast<int>(std::min(cycles / kCyclesPerHelper, most));
}

void detail::run_on_pool(int64_t tasks, int workers, TaskFunction function, const void* body) {
  if (const auto run_on_threads = current_context().run_on_threads) {
    HostedJob job{tasks, workers, function, body};
    job.start.release();
    run_on_threads(&HostedJob::work, &job);
    job.end.acquire();
    if (job.error) std::rethrow_exception(job.error);
    return;
  }
  if (pool().try_run(tasks, workers, function, body)) return;
  // Another caller has the helpers, and so the other cores too.
  for (int64_t task = 0; task < tasks; ++task) function(body, task, 0);
}

}  // namespace cpu

void set_num_threads(int count) {
  if (count < 1 || count > cpu::kMaxThreads) {
    fail<InvalidArgument>("set_num_threads", "got ", count, "; use a number from 1 to ",
                          cpu::kMaxThreads);
  }
  cpu::thread_count = count;
}

int get_num_threads() {
  int count = cpu::thread_count.load(std::memory_order_relaxed);
  if (count != 0) return count;
  cpu::thread_count.compare_exchange_strong(count, cpu::default_thread_count());
  return cpu::thread_count;
}

}  // namespace tenfuse
