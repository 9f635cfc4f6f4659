#pragma once

// The `QueryTerms` that backward's passes read. The host defines `Element`.

#include "attention/arguments.cuh"
#include "attention/softmax.cuh"
#include "common/arguments.cuh"
#include "common/grid.cuh"

using namespace tenfuse::cuda::arguments;

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_prepare(const __grid_constant__ PrepareArguments prepare) {
  constexpr int kLanes = kPrepareLanes;
  constexpr int kPiece = 16 / sizeof(Element);
  // A block has whole rows of one head, as the padding is a multiple of them.
  const uint32 per_head = prepare.padded_queries / (kThreads / kLanes);
  const uint32 all_heads = blockIdx.x / per_head;
  const int query = blockIdx.x % per_head * (kThreads / kLanes) + threadIdx.x / kLanes;
  const auto offset_in = [&](const Strided& view) {
    return all_heads / prepare.heads * view.batch + all_heads % prepare.heads * view.head +
           query * view.row;
  };
  const auto piece_of = [&](const Strided& view, int column) {
    const Element* first = reinterpret_cast<const Element*>(view.data) + offset_in(view) + column;
    return bit_cast<Array<Element, kPiece>>(*reinterpret_cast<const uint4*>(first));
  };
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (blockIdx.x == 0 && threadIdx.x < kBackwardPasses) prepare.counters[threadIdx.x] = 0;

  const bool exists = query < prepare.queries;
  const float2 statistics =
      exists ? reinterpret_cast<const float2*>(
                   prepare.statistics)[int64(all_heads) * prepare.queries + query]
             : float2{0, 0};
  float delta = 0;
#pragma unroll 2
  for (int column = threadIdx.x % kLanes * kPiece; exists && column < prepare.value_width;
       column += kLanes * kPiece) {
    const auto output = piece_of(prepare.output, column), grad = piece_of(prepare.grad, column);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) delta = fmaf(widen(output[i]), widen(grad[i]), delta);
  }
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2) delta += __shfl_xor_sync(~0u, delta, lanes);
  if (threadIdx.x % kLanes != 0) return;

  if (exists && prepare.grad_lse.data != nullptr) {
    delta -= reinterpret_cast<const float*>(prepare.grad_lse.data)[offset_in(prepare.grad_lse)];
  }
  // An infinite offset gives a query with no key weights of 0.
  const auto [largest, total] = statistics;
  const bool is_empty = total == 0;
  const float shift = !is_empty && is_too_large_to_fold<Element>(largest) ? largest : 0;
  QueryTerms& terms = prepare.terms[(int64(all_heads) * prepare.padded_queries + query) / 2];
  terms.offset[query % 2] =
      is_empty ? infinity() : fmaf(largest - shift, float(kLog2E), log2f(total));
  terms.delta[query % 2] = is_empty ? 0 : delta;
  terms.shift[query % 2] = shift;
}
