#pragma once

// One program over many contiguous tensors. A block takes a run of elements of one of them.
//
// The source defines `Program`; `kWidth`, the elements in a pack; `kSingles`, with a bit for each
// input that is one element; and `kReduces`, if each output is reduced over a block's run.

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "common/reduced_outputs.cuh"
#include "common/teams.cuh"
#include "common/warp.cuh"
#include "rows/list_arguments.cuh"

constexpr int kEntryWords = kFirstAddress + Program::kInputs + Program::kOutputs;
// Packs of each input that a thread has in flight.
constexpr int kDepth = 2;

template <int kSlot>
constexpr bool kIsSingle = (kSingles >> kSlot & 1) != 0;

template <int kSlot>
using FoldFor = FoldOf<Program::WrittenAs<kSlot>>;

template <int kCount>
struct Elements {
  template <class T>
  using Of = Array<Compute<T>, kCount>;
  using Inputs = Program::PerInput<Of>;
  using Outputs = Program::PerOutput<Of>;
};

// This block's elements.
struct Run {
  char* inputs[Program::kInputs > 0 ? Program::kInputs : 1];
  char* outputs[Program::kOutputs];
  int size;
  bool is_aligned = true;

  __forceinline__ explicit Run(const MapList& list) {
    int low = 0;
    for (int high = list.maps; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (list.words[middle * kEntryWords + kFirstBlock] <= blockIdx.x) {
        low = middle;
      } else {
        high = middle;
      }
    }
    const auto word = [&](int index) { return list.words[low * kEntryWords + index]; };
    const int64 block = blockIdx.x - word(kFirstBlock);
    const int64 first = block * word(kRun);
    size = min(word(kRun), word(kElements) - first);

    const auto streamed = [&](int operand, int bytes) {
      const int64 address = word(kFirstAddress + operand) + first * bytes;
      is_aligned = is_aligned && (address & (kWidth * bytes - 1)) == 0;
      return reinterpret_cast<char*>(address);
    };
    static_for<Program::kInputs>([&]<int kSlot>(Index<kSlot>) {
      inputs[kSlot] = kIsSingle<kSlot> ? reinterpret_cast<char*>(word(kFirstAddress + kSlot))
                                       : streamed(kSlot, sizeof(Program::Input<kSlot>));
    });
    static_for<Program::kOutputs>([&]<int kSlot>(Index<kSlot>) {
      constexpr int kOperand = Program::kInputs + kSlot;
      constexpr int kBytes = sizeof(Program::Output<kSlot>);
      outputs[kSlot] =
          kReduces ? reinterpret_cast<char*>(word(kFirstAddress + kOperand) + block * kBytes)
                   : streamed(kOperand, kBytes);
    });
  }
};

// The elements from `first` to `end`, which are whole packs of `kCount`. `element` has the values
// of the single inputs.
template <int kCount>
__forceinline__ void run_packs(const Run& run, int first, int end, Program::Inputs element,
                               const Program::Scalars& scalars, Program::Outputs& totals) {
  constexpr int kStep = kThreads * kCount;
#pragma unroll 1
  for (int start = first + threadIdx.x * kCount; start < end; start += kDepth * kStep) {
    typename Elements<kCount>::Inputs loaded[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      // A pack past the end reads the first again: a branch would make the loads wait in turn.
      const int at = start + i * kStep < end ? start + i * kStep : start;
      static_for<Program::kInputs>([&]<int kSlot>(Index<kSlot>) {
        using T = Program::Input<kSlot>;
        if constexpr (!kIsSingle<kSlot>) {
          const auto pack = load_pack<T, kCount>(run.inputs[kSlot] + at * sizeof(T));
#pragma unroll
          for (int j = 0; j < kCount; ++j) get<kSlot>(loaded[i])[j] = pack[j];
        }
      });
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int at = start + i * kStep;
      typename Elements<kCount>::Outputs results;
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        static_for<Program::kInputs>([&]<int kSlot>(Index<kSlot>) {
          if constexpr (!kIsSingle<kSlot>) get<kSlot>(element) = get<kSlot>(loaded[i])[j];
        });
        const Program::Outputs outputs = Program::run(element, scalars.items);
        static_for<Program::kOutputs>(
            [&]<int kSlot>(Index<kSlot>) { get<kSlot>(results)[j] = get<kSlot>(outputs); });
      }
      static_for<Program::kOutputs>([&]<int kSlot>(Index<kSlot>) {
        using T = Program::Output<kSlot>;
        if (at >= end) return;
        if constexpr (kReduces) {
#pragma unroll
          for (int j = 0; j < kCount; ++j)
            get<kSlot>(totals) =
                FoldFor<kSlot>::combine(get<kSlot>(totals), get<kSlot>(results)[j]);
        } else {
          store_pack<T, kCount>(run.outputs[kSlot] + at * sizeof(T), get<kSlot>(results));
        }
      });
    }
  }
}

template <int kSlot>
__forceinline__ void store_total(char* address, typename FoldFor<kSlot>::Value total) {
  using Reducer = FoldFor<kSlot>;
  __shared__ typename Reducer::Value of_warps[kThreads / kWarpSize];
  total = combine_lanes<Reducer>(total, 1, kWarpSize);
  if (lane_id() == 0) of_warps[threadIdx.x / kWarpSize] = total;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll
  for (int warp = 1; warp < kThreads / kWarpSize; ++warp)
    total = Reducer::combine(total, of_warps[warp]);
  store(address, narrow<Program::Output<kSlot>>(total));
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void map_list(
    const __grid_constant__ MapList list, const __grid_constant__ Program::Scalars scalars) {
  const Run run(list);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  Program::Inputs element = {};
  static_for<Program::kInputs>([&]<int kSlot>(Index<kSlot>) {
    if constexpr (kIsSingle<kSlot>)
      get<kSlot>(element) = load_pack<Program::Input<kSlot>>(run.inputs[kSlot])[0];
  });

  Program::Outputs totals;
  static_for<Program::kOutputs>(
      [&]<int kSlot>(Index<kSlot>) { get<kSlot>(totals) = FoldFor<kSlot>::identity(); });
  const int packed = run.is_aligned ? run.size / kWidth * kWidth : 0;
  run_packs<kWidth>(run, 0, packed, element, scalars, totals);
  run_packs<1>(run, packed, run.size, element, scalars, totals);
  static_for<kReduces ? Program::kOutputs : 0>(
      [&]<int kSlot>(Index<kSlot>) { store_total<kSlot>(run.outputs[kSlot], get<kSlot>(totals)); });
}
