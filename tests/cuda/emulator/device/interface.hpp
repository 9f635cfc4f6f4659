#pragma once

// What the emulator and a kernel that it has compiled know of each other.

namespace emulator {

struct Index3 {
  unsigned x;
  unsigned y;
  unsigned z;
};

/// What one lane brings to an instruction of its whole warp.
struct Offer {
  unsigned long long words[4];
};

/// The running thread's view of the GPU.
struct Machine {
  Index3 thread;
  Index3 block;
  Index3 block_size;
  Index3 grid_size;
  char* shared_memory;
  void (*wait_for_block)();
  /// Waits for the warp, and gives each of its 32 lanes' offers.
  const Offer* (*exchange)(const Offer& offer);
};

struct Kernel {
  int parameter_count;
  int parameter_bytes[8];
  void (*run)(const Machine& machine, const void* const* arguments);
};

}  // namespace emulator
