#pragma once

#include <cstdint>

namespace tenfuse::cpu {

/// Work is shared only if it has two parts of this many cycles, some ten times a hand-over.
inline constexpr int64_t kCyclesPerShare = 16384;
/// Hand-overs overlap, so once work is shared, this much of it pays for another thread.
inline constexpr int64_t kCyclesPerHelper = 4096;

/// How many threads pay for work of about `cycles` that comes in `tasks` parts.
int workers_for(double cycles, int64_t tasks);

namespace detail {
using TaskFunction = void (*)(const void* body, int64_t task, int worker);
void run_on_pool(int64_t tasks, int workers, TaskFunction function, const void* body);
}  // namespace detail

/// Calls `body(task, worker)` for each task below `tasks`, and waits. `worker` is below `workers`,
/// and no two calls have the same at once. Which thread runs a task is left to chance, so no result
/// may depend on it. If tasks throw, one of their errors is thrown here.
template <class Body>
void parallel_for(int64_t tasks, int workers, const Body& body) {
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  const auto call = [](const void* erased, int64_t task, int worker) {
    (*static_cast<const Body*>(erased))(task, worker);
  };
  detail::run_on_pool(tasks, workers, call, &body);
}

}  // namespace tenfuse::cpu
