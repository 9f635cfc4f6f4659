#pragma once

// The Hopper kernel. A block stays on its multiprocessor and works through many tiles, with three
// warpgroups: a producer that only asks for loads, and two consumers that multiply.
//
// The consumers either share each tile, which moves the fewest bytes, or ping-pong on tiles of
// their own. Then one runs its epilogue while the other holds the tensor cores, so an epilogue is
// free as long as it is shorter than a tile's main loop. Nothing hides a block's last epilogue, so
// if that is a long one, the idle consumer takes half of it.

#include "gemm/sm90_epilogue.cuh"
#include "gemm/sm90_pipeline.cuh"

constexpr int kConsumerWarps = 4 * kConsumers;

// The 168 registers that each thread starts with, shared out anew.
constexpr int kProducerRegisters = Problem::kGroupsM || Problem::kGroupsK || kHasPatches ? 40 : 24;
constexpr int kConsumerRegisters = (3 * 168 - kProducerRegisters) / kConsumers;

// Named barriers: one for both consumers, and two for each.
constexpr int kHalvingBarrier = 1;
constexpr int kFirstTurnBarrier = 2;
constexpr int kFirstEpilogueBarrier = kFirstTurnBarrier + kConsumers;

// Dense inputs are requested this many steps before their epilogue: time enough to come from
// memory, but not to be pushed out of the L2 again.
constexpr int kInputLead = 8;

// Only A's and B's panels, and the chunk buffers, need the alignment of their swizzle.
struct SharedRest {
  alignas(16) Array<char, kConsumerWarps * kWarpBufferBytes + kConsumers * kVectorBytes> epilogue;
  uint64 inputs_arrived[kConsumerWarps][Tiling::kInputBuffers];
  StagePipeline pipeline;
};
static_assert(sizeof(Stages) + sizeof(SharedRest) <= Tiling::kSharedBytes);

__forceinline__ void initialize_barriers(SharedRest& shared) {
  if (threadIdx.x < Tiling::kStages) shared.pipeline.initialize(threadIdx.x);
  if (threadIdx.x < kConsumerWarps * Tiling::kInputBuffers) {
    ptx::mbarrier_init(
        shared.inputs_arrived[threadIdx.x % kConsumerWarps][threadIdx.x / kConsumerWarps], 1);
  }
  ptx::fence_mbarrier_init();
  __syncthreads();
  if constexpr (kClusterSize > 1) ptx::barrier_cluster_sync();
}

// The accumulators of a block's last 64 rows, on their way from one consumer to the other. They
// take the place of the stages, which have served.
struct LastRows {
  using Four = Array<Accumulator, 4>;
  alignas(16) Four fours[Tiling::kColumns / 8][kWarpgroupSize];

  __forceinline__ void give(const BlockSums& sums) {
    meet();
#pragma unroll
    for (int i = 0; i < Tiling::kColumns / 2; ++i) mine(i) = sums[i];
    meet();
  }

  __forceinline__ void take(BlockSums& sums) {
    meet();
    meet();
#pragma unroll
    for (int i = 0; i < Tiling::kColumns / 2; ++i) sums[i] = mine(i);
  }

  // The first time, nobody reads the stages any more. The second, the accumulators are there.
  static __forceinline__ void meet() {
    ptx::barrier_sync(kHalvingBarrier, kConsumers * kWarpgroupSize);
  }

  __forceinline__ Accumulator& mine(int i) {
    return fours[i / 4][threadIdx.x % kWarpgroupSize][i % 4];
  }
};
static_assert(!Tiling::kHalvesLastTile ||
              (kRowBlocks == 2 && kInputBytes == 0 && sizeof(LastRows) <= sizeof(Stages)));

// `warp` counts over both consumers.
__forceinline__ void consume(const Gemm& gemm, const LiveSizes& live,
                             const Program::Scalars& scalars, const TensorMaps& maps,
                             Stages& stages, SharedRest& shared, int warp) {
  const int consumer = warp / 4;
  const int first_row = Tiling::kPingPong ? 0 : consumer * kConsumerRows;
  Schedule schedule(gemm, live);
  const auto steps_of = [&](int turn) -> int {
    return Problem::kGroupsK ? warp_uniform(schedule.steps(turn)) : schedule.steps(turn);
  };
  WarpEpilogue epilogue(
      gemm, scalars, maps, warp % 4, &shared.epilogue[warp * kWarpBufferBytes],
      shared.inputs_arrived[warp],
      &shared.epilogue[kConsumerWarps * kWarpBufferBytes + consumer * kVectorBytes],
      kFirstEpilogueBarrier + consumer);
  LastRows& last_rows = reinterpret_cast<LastRows&>(stages);
  StageCursor cursor;

  const auto multiply = [&](int turn, const Tile& tile, bool hands_over, TileSums& sums) {
    const int steps = steps_of(turn);
    if (Tiling::kPingPong && turn > 0) {
      cursor.skip(steps_of(turn - 1));
      ptx::barrier_sync(kFirstTurnBarrier + consumer, kConsumers * kWarpgroupSize);
    }
    const auto started = [&](int step) {
      if (hands_over && step == steps - 1) {
        ptx::barrier_arrive(kFirstTurnBarrier + 1 - consumer, kConsumers * kWarpgroupSize);
      }
      if (step == max(steps - kInputLead, 0)) epilogue.request_inputs(tile, hands_over);
    };
    if constexpr (kIsFloat8<Element>) {
      accumulate_in_registers(stages, shared.pipeline, cursor, steps, first_row, sums, started);
    } else {
      accumulate(stages, shared.pipeline, cursor, steps, first_row, sums, started);
    }
  };

  wait_for_earlier_kernels();
  if constexpr (Problem::kGroupsM) zero_rows_of_no_group(gemm, kConsumers * kWarpgroupSize);
  for (int turn = Tiling::kPingPong ? consumer : 0;; turn += kConsumers / kConsumersPerTile) {
    // A block may have no live tile, and then has no turn before its first either.
    const bool helps = !schedule.has(turn);
    if (helps && !(Tiling::kHalvesLastTile && schedule.has(turn - 1))) break;
    const bool hands_over = Tiling::kPingPong && schedule.has(turn + 1);
    const bool halved = Tiling::kHalvesLastTile && !hands_over;
    Tile tile = schedule[turn - helps];
    tile.row += helps ? kConsumerRows / 2 : first_row;
    const WarpEpilogue::Vectors vectors = epilogue.fetch_vectors(tile);
    TileSums sums;
    // The first `wgmma` ignores these zeros, but without them NVRTC before 12.9 serialises all.
    if (helps || __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1209) sums = {};
    if (helps) {
      last_rows.take(sums[0]);
    } else {
      multiply(turn, tile, hands_over, sums);
      if (halved) last_rows.give(sums[kRowBlocks - 1]);
    }
    epilogue.run(tile, vectors, sums, halved);
  }
  epilogue.drain();
}

extern "C" __global__ void __launch_bounds__((1 + kConsumers) * kWarpgroupSize, 1)
    gemm_sm90(const __grid_constant__ TensorMaps maps, const __grid_constant__ Gemm gemm,
              const __grid_constant__ Program::Scalars scalars,
              const __grid_constant__ Windows windows) {
  char* memory = dynamic_shared_memory();
  Stages& stages = *reinterpret_cast<Stages*>(memory);
  SharedRest& shared = *reinterpret_cast<SharedRest*>(memory + sizeof(Stages));

  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (warp == kConsumerWarps && ptx::elect_sync()) {
#pragma unroll
    for (const TensorMap& map : maps.maps) ptx::prefetch_tensormap(map);
  }
  initialize_barriers(shared);
  const LiveSizes live(gemm);

  if (warp >= kConsumerWarps) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp == kConsumerWarps && ptx::elect_sync())
      produce(gemm, live, maps, windows, stages, shared.pipeline);
  } else {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    consume(gemm, live, scalars, maps, stages, shared, warp);
  }
}
