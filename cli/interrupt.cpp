#include "interrupt.hpp"

#include <atomic>
#include <csignal>

#include "tenfuse/distributed.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse::cli {
namespace {

std::atomic<int> caught = 0;

void note(int signal) { caught = signal; }

}  // namespace

void catch_signals() {
  std::signal(SIGINT, note);
  std::signal(SIGTERM, note);
}

int caught_signal() {
  if (distributed::get_world_size() == 1) return caught;
  const Tensor signal = asarray({caught.load()});
  distributed::all_reduce(signal, ReduceOp::Max);
  return signal.item<int>();
}

}  // namespace tenfuse::cli
