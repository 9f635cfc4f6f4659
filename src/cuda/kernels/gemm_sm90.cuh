#pragma once

// The Hopper kernel. A block stays on its multiprocessor and works through many tiles, with three
// warpgroups: a producer that only asks for loads, and two consumers that multiply.
//
// The consumers either share each tile, which moves the fewest bytes, or ping-pong on tiles of
// their own. Then one runs its epilogue while the other holds the tensor cores, so an epilogue is
// free as long as it is shorter than a tile's main loop.

#include "gemm_sm90_epilogue.cuh"
#include "gemm_sm90_pipeline.cuh"

constexpr int kConsumerWarps = 4 * kConsumers;

// The 168 registers that each thread starts with, shared out anew.
constexpr int kProducerRegisters = 24;
constexpr int kConsumerRegisters = 240;

// Named barriers, one for each consumer.
constexpr int kFirstTurnBarrier = 1;
constexpr int kFirstEpilogueBarrier = kFirstTurnBarrier + kConsumers;

// Dense inputs are requested this many steps before their epilogue: time enough to come from
// memory, but not to be pushed out of the L2 again.
constexpr int kInputLead = 8;

// Only A's and B's panels, and the chunk buffers, need the alignment of their swizzle.
struct SharedRest {
  alignas(16) Array<char, kConsumerWarps * kWarpBufferBytes + kConsumers * kVectorBytes> epilogue;
  uint64 inputs_arrived[kConsumerWarps][Tiling::kInputBuffers];
  StageBarriers barriers;
};
static_assert(sizeof(Stages) + sizeof(SharedRest) <= Tiling::kSharedBytes);

// A value that the whole warp agrees on. After a shuffle the compiler keeps it in a uniform
// register, where it would otherwise read a special register again in every step.
__forceinline__ uint32 once(uint32 value) { return __shfl_sync(~0u, value, 0); }

__forceinline__ void initialize_barriers(SharedRest& shared) {
  if (threadIdx.x < Tiling::kStages) shared.barriers.initialize(threadIdx.x);
  if (threadIdx.x < kConsumerWarps * Tiling::kInputBuffers) {
    ptx::initialize_barrier(
        shared.inputs_arrived[threadIdx.x % kConsumerWarps][threadIdx.x / kConsumerWarps], 1);
  }
  ptx::publish_barriers();
  __syncthreads();
  if constexpr (kClusterSize > 1) ptx::sync_cluster();
}

// `warp` counts over both consumers.
__forceinline__ void consume(const Gemm& gemm, const Program::Scalars& scalars,
                             const TensorMaps& maps, const Stages& stages, SharedRest& shared,
                             int warp) {
  const int consumer = warp / 4;
  const int first_row = Tiling::kPingPong ? 0 : consumer * kConsumerRows;
  const Schedule schedule(gemm);
  const int steps = schedule.steps();
  WarpEpilogue epilogue(
      gemm, scalars, maps, warp % 4, &shared.epilogue[warp * kWarpBufferBytes],
      shared.inputs_arrived[warp],
      &shared.epilogue[kConsumerWarps * kWarpBufferBytes + consumer * kVectorBytes],
      kFirstEpilogueBarrier + consumer);
  StageCursor cursor;
  wait_for_earlier_kernels();

  for (int turn = Tiling::kPingPong ? consumer : 0; schedule.has(turn);
       turn += kConsumers / kConsumersPerTile) {
    Tile tile = schedule[turn];
    tile.row += first_row;
    const WarpEpilogue::Vectors vectors = epilogue.fetch_vectors(tile);
    if (Tiling::kPingPong && turn > 0) {
      cursor.skip(steps);
      ptx::sync_named(kFirstTurnBarrier + consumer, kConsumers * kWarpgroupSize);
    }
    const bool hands_over = Tiling::kPingPong && schedule.has(turn + 1);
    const auto started = [&](int step) {
      if (hands_over && step == steps - 1) {
        ptx::arrive_named(kFirstTurnBarrier + 1 - consumer, kConsumers * kWarpgroupSize);
      }
      if (step == max(steps - kInputLead, 0)) epilogue.request_inputs(tile);
    };
    TileSums sums;
    if constexpr (kIsFloat8<Element>) {
      accumulate_in_registers(stages, shared.barriers, cursor, steps, first_row, sums, started);
    } else {
      accumulate(stages, shared.barriers, cursor, steps, first_row, sums, started);
    }
    epilogue.run(tile, vectors, sums);
  }
  epilogue.drain();
}

extern "C" __global__ void __launch_bounds__((1 + kConsumers) * kWarpgroupSize, 1)
    gemm_sm90(const __grid_constant__ TensorMaps maps, const __grid_constant__ Gemm gemm,
              const __grid_constant__ Program::Scalars scalars) {
  extern __shared__ __align__(1024) char declared[];
  char* memory = static_cast<char*>(__cvta_shared_to_generic(once(ptx::shared_address(declared))));
  Stages& stages = *reinterpret_cast<Stages*>(memory);
  SharedRest& shared = *reinterpret_cast<SharedRest*>(memory + sizeof(Stages));

  const int warp = once(threadIdx.x / kWarpSize);
  if (warp == kConsumerWarps && ptx::elect_one()) {
#pragma unroll
    for (const TensorMap& map : maps.maps) ptx::prefetch_map(map);
  }
  initialize_barriers(shared);

  if (warp >= kConsumerWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == kConsumerWarps && ptx::elect_one()) produce(gemm, maps, stages, shared.barriers);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume(gemm, scalars, maps, stages, shared, warp);
  }
}
