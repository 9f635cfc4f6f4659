#pragma once

// Zeroes a scheduler's counter. Unlike a memset, it lets the kernels around it overlap.

#include "common/grid.cuh"

extern "C" __global__ void attention_zero(unsigned* counter) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  *counter = 0;
}
