#pragma once

// Combines values over the blocks of a cluster, on Hopper and later.

#include "common/ptx.cuh"
#include "common/teams.cuh"
#if __CUDA_ARCH__ >= 900
#include "sm90/ptx.cuh"
#endif

// In each block's shared memory, where every block of the cluster posts its teams' values. Posts
// complete on a barrier, which spares the fence that a barrier over the cluster would need; and a
// block that has all of its post is read by nobody, so it may end.
template <class Reducer>
struct Mailbox {
  using Value = typename Reducer::Value;

  Value values[kMaxCluster][32];
  uint64 arrival;

  __forceinline__ void open(const Teams& teams) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      ptx::mbarrier_init(arrival, 1);
      ptx::mbarrier_arrive_expect_tx(arrival, (teams.splits << teams.spacing_log2) * sizeof(Value));
      ptx::fence_mbarrier_init();
    }
    __syncwarp();
    __cluster_barrier_arrive_relaxed();
#endif
  }

  // Gives every member of a team that fills its block the total over the cluster.
  __forceinline__ Value combine(const Teams& teams, const Member& me, Value value) {
#if __CUDA_ARCH__ >= 900
    const int team = threadIdx.x & ((1 << teams.spacing_log2) - 1);
    __cluster_barrier_wait();
    if (me.rank < teams.splits) post(value, &values[me.split][team], me.rank);
    ptx::mbarrier_wait(arrival, 0);
    value = combine_shared<Reducer>(teams, teams.splits,
                                    [&](int split) { return values[split][team]; });
#endif
    return value;
  }

 private:
  __forceinline__ void post(const Value& value, Value* slot, uint32 block) {
    const auto words = bit_cast<Array<uint32, sizeof(Value) / 4>>(value);
#pragma unroll
    for (int i = 0; i < sizeof(Value) / 4; ++i) {
      asm volatile(
          "{ .reg .b32 slot, arrival;"
          " mapa.shared::cluster.u32 slot, %0, %2; mapa.shared::cluster.u32 arrival, %1, %2;"
          " st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [slot], %3, [arrival]; }" ::
              "r"(ptx::shared_address(slot) + 4 * i),
          "r"(ptx::shared_address(&arrival)), "r"(block), "r"(words[i])
          : "memory");
    }
  }
};
