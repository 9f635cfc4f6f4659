// A block's threads are fibres. Each warp runs alone up to the block's next barrier, and the order
// of blocks, warps and lanes changes from launch to launch, so that a missing barrier shows.

#include "blocks.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>

// Saves the registers that a call must keep on this stack, and goes on with those on `to`.
// `swapcontext` would make a system call each time.
extern "C" void emulator_switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
emulator_switch_stacks:
  .irp name, rbx, rbp, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbp, rbx
  pop %\name
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");

namespace emulator {
namespace {

constexpr unsigned kWarp = 32;
constexpr int kSavedRegisters = 6;
// Not a power of two, so that the stacks' tops spread over the cache.
constexpr size_t kStackBytes = (128 << 10) + 320;

enum class State : uint8_t { Ready, AtWarp, AtBlock, Ended };

struct Fibre {
  void* stack_pointer;
  State state;
};

struct Gpu {
  Machine machine;
  const Kernel* kernel;
  const void* const* arguments;
  bool backwards;
  void* scheduler;
  std::array<Fibre, kMostThreads> fibres;
  // A lane may offer again while later ones still read.
  std::array<std::array<Offer, kWarp>, 2> offers;
  int turn;
  alignas(1024) std::array<char, kMostSharedBytes> shared_memory;
  alignas(64) std::array<std::array<char, kStackBytes>, kMostThreads> stacks;
};

Gpu gpu;

unsigned in_order(unsigned step, unsigned count) { return gpu.backwards ? count - 1 - step : step; }

void yield(State state) {
  Fibre& fibre = gpu.fibres[gpu.machine.thread.x];
  fibre.state = state;
  emulator_switch_stacks(&fibre.stack_pointer, gpu.scheduler);
}

void wait_for_block() { yield(State::AtBlock); }

const Offer* exchange(const Offer& offer) {
  Offer* offers = gpu.offers[gpu.turn].data();
  offers[gpu.machine.thread.x % kWarp] = offer;
  yield(State::AtWarp);
  return offers;
}

void run_thread() {
  gpu.kernel->run(gpu.machine, gpu.arguments);
  yield(State::Ended);
}

// Runs the warp until no lane can go on without the block.
bool run_warp(unsigned first, unsigned lanes) {
  for (;; gpu.turn ^= 1) {
    bool at_warp = false;
    bool at_block = false;
    for (unsigned step = 0; step < lanes; ++step) {
      gpu.machine.thread.x = first + in_order(step, lanes);
      const Fibre& fibre = gpu.fibres[gpu.machine.thread.x];
      if (fibre.state == State::Ended) continue;
      emulator_switch_stacks(&gpu.scheduler, fibre.stack_pointer);
      at_warp |= fibre.state == State::AtWarp;
      at_block |= fibre.state == State::AtBlock;
    }
    if (!at_warp || at_block) return !at_warp;
  }
}

bool run_block(unsigned threads) {
  for (unsigned thread = 0; thread < threads; ++thread) {
    // The stack is as if `run_thread` had been called, with saved registers below that.
    void** start = reinterpret_cast<void**>(gpu.stacks[thread].data() + kStackBytes) - 2;
    *start = reinterpret_cast<void*>(run_thread);
    gpu.fibres[thread] = {start - kSavedRegisters, State::Ready};
  }
  const unsigned warps = (threads + kWarp - 1) / kWarp;
  const auto has_ended = [](const Fibre& fibre) { return fibre.state == State::Ended; };
  while (!std::all_of(gpu.fibres.begin(), gpu.fibres.begin() + threads, has_ended)) {
    for (unsigned step = 0; step < warps; ++step) {
      const unsigned first = in_order(step, warps) * kWarp;
      if (!run_warp(first, std::min(kWarp, threads - first))) return false;
    }
  }
  return true;
}

}  // namespace

bool run_grid(const Kernel& kernel, Index3 grid, unsigned threads, unsigned shared_bytes,
              const void* const* arguments) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  gpu.machine = {{}, {}, {threads, 1, 1}, grid, gpu.shared_memory.data(), wait_for_block, exchange};
  gpu.kernel = &kernel;
  gpu.arguments = arguments;
  gpu.backwards = !gpu.backwards;
  for (unsigned z = 0; z < grid.z; ++z) {
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = 0; x < grid.x; ++x) {
        gpu.machine.block = {in_order(x, grid.x), y, z};
        // NaN, in every float type.
        std::fill_n(gpu.shared_memory.begin(), shared_bytes, '\xff');
        if (!run_block(threads)) return false;
      }
    }
  }
  return true;
}

}  // namespace emulator
