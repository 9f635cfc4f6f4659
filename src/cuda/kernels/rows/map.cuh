#pragma once

// A program with no sums, over any number of axes.

#include "rows/item.cuh"

__forceinline__ Place locate(const MapSpace& space, const Operands& operands, int64 item) {
  Place place(operands);
#pragma unroll 1
  for (int axis = 0; axis + 1 < space.axes; ++axis) {
    const int64 above = item / space.sizes[axis];
    place.move(space, operands, axis, item - above * space.sizes[axis].value);
    item = above;
  }
  place.move(space, operands, space.axes - 1, item);
  return place;
}

// Unless told that one block is enough, ptxas saves registers by moving loads behind arithmetic.
extern "C" __global__ __launch_bounds__(kThreads, 1) void map(
    const __grid_constant__ MapSpace space, const __grid_constant__ Operands operands,
    const __grid_constant__ Program::Scalars scalars) {
  const int64 first = int64(blockIdx.x) * (kThreads * kUnroll) + threadIdx.x;
  Place places[kUnroll];
  InputItems inputs[kUnroll];
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    places[i] = locate(space, operands, min(first + i * kThreads, space.items - 1));
  }
  wait_for_earlier_kernels();
  let_next_kernel_start();
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) inputs[i] = load_inputs(space, operands, places[i]);
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const OutputItems outputs = evaluate(inputs[i], scalars);
    if (first + i * kThreads < space.items) store_outputs(space, operands, places[i], outputs);
  }
}
