#pragma once

// Runs a program on one item of a `map`: `kWidth` elements of each operand.
//
// The source defines `Program`, `kWidth`, and `kUnroll`, the items that a thread loads at once.
// With `kWhole`, no item lacks an element. An operand that has its bit in `kPacked` moves as one
// aligned pack, and one that has it in `kBroadcast` as one element.

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "common/teams.cuh"

constexpr int kOperands = Program::kInputs + Program::kOutputs;
using Operands = Array<MapOperand, kOperands>;

template <class T>
using ItemOf = Array<Compute<T>, kWidth>;
using InputItems = Program::PerInput<ItemOf>;
using OutputItems = Program::PerOutput<ItemOf>;

// Where an item starts.
struct Place {
  char* addresses[kOperands];
  int64 within = 0;

  Place() = default;
  __forceinline__ explicit Place(const Operands& operands) {
#pragma unroll
    for (int i = 0; i < kOperands; ++i) addresses[i] = operands[i].data;
  }

  __forceinline__ void move(const MapSpace& space, const Operands& operands, int axis, int64 by) {
#pragma unroll
    for (int i = 0; i < kOperands; ++i) addresses[i] += by * operands[i].strides[axis];
    within += by * space.within.strides[axis];
  }

  __forceinline__ bool has(const MapSpace& space, int element) const {
    return kWhole || element == 0 || within + element * space.within.step < space.limit;
  }
};

// An element that does not exist reads the first again: a branch would make the loads wait for one
// another.
template <int kSlot>
__forceinline__ auto load_input(const MapSpace& space, const MapOperand& input,
                                const Place& place) {
  using T = Program::Input<kSlot>;
  const char* address = place.addresses[kSlot];
  ItemOf<T> item;
  if constexpr (kSame<T, Position>) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) item[i] = int64(address) + i * input.step;
  } else if constexpr ((kPacked | kBroadcast) >> kSlot & 1) {
    const auto pack = load_pack < T, (kBroadcast >> kSlot & 1) ? 1 : kWidth > (address);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) item[i] = pack[i];
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      item[i] = load_pack<T>(place.has(space, i) ? address + i * input.step : address)[0];
    }
  }
  return item;
}

__forceinline__ InputItems load_inputs(const MapSpace& space, const Operands& operands,
                                       const Place& place) {
  InputItems items;
  static_for<Program::kInputs>([&]<int kSlot>(Index<kSlot>) {
    get<kSlot>(items) = load_input<kSlot>(space, operands[kSlot], place);
  });
  return items;
}

__forceinline__ OutputItems evaluate(const InputItems& items, const Program::Scalars& scalars) {
  OutputItems results;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    Program::Inputs inputs;
    static_for<Program::kInputs>(
        [&]<int kSlot>(Index<kSlot>) { get<kSlot>(inputs) = get<kSlot>(items)[i]; });
    const Program::Outputs outputs = Program::run(inputs, scalars.items);
    static_for<Program::kOutputs>(
        [&]<int kSlot>(Index<kSlot>) { get<kSlot>(results)[i] = get<kSlot>(outputs); });
  }
  return results;
}

// Writes the elements one by one, as T.
template <class T>
__forceinline__ void scatter(const MapSpace& space, const Place& place, char* address, int64 step,
                             const ItemOf<T>& item) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (place.has(space, i)) store(address + i * step, narrow<T>(item[i]));
  }
}

// Writes the outputs that are not reduced.
__forceinline__ void store_outputs(const MapSpace& space, const Operands& operands,
                                   const Place& place, const OutputItems& items) {
  static_for<Program::kOutputs>([&]<int kSlot>(Index<kSlot>) {
    using T = Program::Output<kSlot>;
    constexpr int kOperand = Program::kInputs + kSlot;
    if constexpr (kPacked >> kOperand & 1) {
      store_pack<T, kWidth>(place.addresses[kOperand], get<kSlot>(items));
    } else if constexpr (Program::kReduced<kSlot> == Reduced::None) {
      scatter<T>(space, place, place.addresses[kOperand], operands[kOperand].step,
                 get<kSlot>(items));
    }
  });
}

// The axes of a program with reduced outputs; see map_sum.cuh.
constexpr int kColumnAxis = 0;
constexpr int kRowAxis = 1;
constexpr int kSplitAxis = 2;

template <class T>
__forceinline__ void store_sum(const MapOperand& output, char* address, int64 split,
                               Compute<T> sum) {
  if (output.strides[kSplitAxis] == 0) {
    store(address, narrow<T>(sum));
  } else {
    store(address + split * output.strides[kSplitAxis], sum);
  }
}
