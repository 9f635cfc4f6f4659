#pragma once

// Copies one or two operands to lines that start on 16 bytes, and fills the last 16 of each with
// zeros. A thread writes one such piece. The source defines `kBytes`, the size of an element.

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "common/teams.cuh"

extern "C" __global__ __launch_bounds__(kThreads) void gemm_copy(
    const __grid_constant__ OperandCopies copies) {
  using Element = Word<kBytes>;
  constexpr int kPiece = 16 / kBytes;
  const bool is_second = blockIdx.x >= copies.blocks_of_first;
  const OperandCopyArguments& copy = copies.each[is_second];
  const int64 piece =
      (blockIdx.x - (is_second ? copies.blocks_of_first : 0)) * kThreads + threadIdx.x;
  const int64 line = piece / copy.pieces_in_line;
  const int64 first = (piece - line * copy.pieces_in_line.value) * kPiece;
  const char* source = copy.source + first * copy.step;
  int64 rest = line;
  for (int axis = 0; axis < copy.axes; ++axis) {
    const int64 outer = rest / copy.sizes[axis];
    source += (rest - outer * copy.sizes[axis].value) * copy.strides[axis];
    rest = outer;
  }
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (line >= copy.lines) return;

  const int inside = min(copy.length - first, int64(kPiece));
  Array<Element, kPiece> elements = {};
#pragma unroll
  for (int i = 0; i < kPiece; ++i, source += copy.step) {
    if (i < inside) elements[i] = load_pack<Element>(source).word;
  }
  store(copy.target + line * copy.pitch + first * kBytes, bit_cast<uint4>(elements));
}
