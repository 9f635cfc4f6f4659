#pragma once

// A convolution in groups too narrow for a GEMM, with its epilogue. The source also defines what
// rows/item.cuh needs; an item is a lane of one result. `kAccumulator` is that input's slot, and
// `kSameInRow` has a bit for each operand that is broadcast along a row, as a bias is.

#include "conv/strips.cuh"
#include "rows/item.cuh"

// A lane's weights for one term of the patch.
struct alignas(kWidth * sizeof(Sum)) LaneWeights {
  Sum values[kWidth];
};

// `weights` is [terms, lanes + 1], so that neighbouring terms fall into different banks.
__forceinline__ void stage_filters(const StridedArray& filters, const Strips& strips,
                                   LaneWeights* weights) {
  const int lanes = strips.lanes.value, first = blockIdx.x * lanes * kWidth;
  const int count = min(lanes * kWidth, strips.outputs - first) * kTerms;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kBlockThreads) {
    const int output = i / kTerms, term = i % kTerms, tap = term / kChannels;
    const auto [group, member] = divide(first + output, strips.group_outputs);
    const int at[] = {group, member, tap / kColumnTaps, tap % kColumnTaps, term % kChannels};
    const char* weight = filters.data;
#pragma unroll
    for (int axis = 0; axis < 5; ++axis) weight += at[axis] * filters.strides[axis];
    weights[term * (lanes + 1) + output / kWidth].values[output % kWidth] =
        load_pack<Element>(weight)[0];
  }
  __syncthreads();
}

// An operand's `strides` are those of [N, rows, columns, outputs].
__forceinline__ void finish_strip(const Operands& operands, const Program::Scalars& scalars,
                                  const Strip& strip, const Lane& lane,
                                  const Array<Sum, kWidth>* sums) {
  // An output may be an input, so the compiler would not move loads above the stores.
  constexpr int kAtOnce = Program::kInputs <= 3 ? 4 : 2;
  const MapSpace whole{};
  Place first(operands);
#pragma unroll
  for (int i = 0; i < kOperands; ++i) first.addresses[i] += strip.offset(operands[i].strides, lane);
  const auto place_of = [&](int window) {
    Place place = first;
#pragma unroll
    for (int i = 0; i < kOperands; ++i) {
      if (!(kSameInRow >> i & 1)) place.addresses[i] += window * operands[i].strides[2];
    }
    return place;
  };
#pragma unroll
  for (int begin = 0; begin < kWindows; begin += kAtOnce) {
    const int end = min(begin + kAtOnce, kWindows);
    InputItems inputs[kAtOnce];
#pragma unroll
    for (int window = begin; window < end; ++window) {
      const Place place = place_of(strip.has(window) ? window : 0);
      static_for<Program::kInputs>([&]<int kSlot>(Index<kSlot>) {
        auto& item = get<kSlot>(inputs[window - begin]);
        if constexpr (kSlot == kAccumulator) {
          item = sums[window];
        } else {
          item = load_input<kSlot>(whole, operands[kSlot], place);
        }
      });
    }
#pragma unroll
    for (int window = begin; window < end; ++window) {
      const OutputItems outputs = evaluate(inputs[window - begin], scalars);
      if (strip.has(window)) store_outputs(whole, operands, place_of(window), outputs);
    }
  }
}

extern "C" __global__ __launch_bounds__(kBlockThreads, 2) void conv_direct(
    const __grid_constant__ Windows windows, const __grid_constant__ Strips strips,
    const __grid_constant__ StridedArray filters, const __grid_constant__ Operands operands,
    const __grid_constant__ Program::Scalars scalars) {
  extern __shared__ __align__(16) char memory[];
  LaneWeights* weights = reinterpret_cast<LaneWeights*>(memory);
  wait_for_earlier_kernels();
  stage_filters(filters, strips, weights);
  let_next_kernel_start();
  const Lane lane(strips, blockIdx.x);
  if (!lane.exists) return;

  constexpr int kRowsAtOnce = kRowTaps * sizeof(TapRow) <= 256 ? kRowTaps : 1;
#pragma unroll 1
  for (int index = blockIdx.y * strips.slots + lane.slot; index < strips.count;
       index += gridDim.y * strips.slots) {
    const Strip strip(windows, strips, index);
    Array<Sum, kWidth> sums[kWindows] = {};
#pragma unroll kRowsAtOnce
    for (int row = 0; row < kRowTaps; ++row) {
      const TapRow inputs(windows, strips, lane, strip, row);
#pragma unroll
      for (int i = 0; i < kChannels * kColumnTaps; ++i) {
        const int channel = i / kColumnTaps, tap = i % kColumnTaps;
        const int term = (row * kColumnTaps + tap) * kChannels + channel;
        const LaneWeights weight = weights[term * (strips.lanes.value + 1) + lane.index];
#pragma unroll
        for (int j = 0; j < kWindows * kWidth; ++j) {
          const int window = j / kWidth, output = j % kWidth;
          Sum& sum = sums[window][output];
          sum = fma(inputs.at(window, tap, channel, output), weight.values[output], sum);
        }
      }
    }
    finish_strip(operands, scalars, strip, lane, sums);
  }
}
