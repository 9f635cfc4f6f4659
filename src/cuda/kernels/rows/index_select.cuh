#pragma once

// The source defines `kBytes`, the size of an element or of a run of them that share an index.

#include "rows/indices.cuh"

extern "C" __global__ __launch_bounds__(kThreads) void index_select(
    const IndexSelectArguments arguments) {
  using Element = Word<kBytes>;
  const int64 element = int64(blockIdx.x) * kThreads + threadIdx.x;
  const int64 row = element / arguments.inner;
  const int64 inner = element - row * arguments.inner.value;
  const int64 outer = row / arguments.count;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (element >= arguments.elements) return;

  const int64 index =
      load_index(arguments.indices, outer, row - outer * arguments.count.value, inner);
  Element value = {};
  if (check_index(arguments.indices, index)) {
    value = load_pack<Element>(element_of(arguments.input, outer, index, inner)).word;
  }
  store(arguments.output + element * kBytes, value);
}
