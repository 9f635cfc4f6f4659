#pragma once

// A thread takes two features of one head: the query's, then the key's, then the value's. The host
// defines `Element`, the `Program` that turns a pair, and `kOperands`, each of its inputs' operand.

#include "attention/arguments.cuh"
#include "common/fault.cuh"
#include "common/grid.cuh"

using namespace tenfuse::cuda::arguments;

extern "C" __global__ void __launch_bounds__(kThreads)
    rotate_and_cache(const __grid_constant__ RotateAndCache call) {
  // The grid's x counts the batch's rows, and y their features.
  const uint32 index = blockIdx.y * kThreads + threadIdx.x;
  const int batch = blockIdx.x / call.rows, row = blockIdx.x % call.rows;
  const int pair = index % call.pairs_of_head;
  int head = index / call.pairs_of_head, part = 0;
  for (; part < 3 && head >= call.heads[part]; ++part) head -= call.heads[part];
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (part == 3 || 2 * pair >= call.widths[part]) return;

  const auto at = [&]<class T>(const Strided& view, T*, int64 of_row, int column) {
    return reinterpret_cast<T*>(view.data) + batch * view.batch + head * view.head +
           of_row * view.row + column * view.column;
  };
  constexpr Element* kElement = nullptr;
  const bool turns = part < 2 && pair < call.turning_pairs;
  const bool is_apart = turns && !call.interleaved;
  const int first = is_apart ? pair : 2 * pair;
  const int second = is_apart ? pair + call.turning_pairs : min(first + 1, call.widths[part] - 1);
  Array<Element, 2> members = {*at(call.sources[part], kElement, row, first),
                               *at(call.sources[part], kElement, row, second)};
  int64 slot = row;
  if (part > 0) slot += call.starts == nullptr ? call.start : call.starts[batch * call.start];
  if (turns) {
    Program::Inputs inputs;
    static_for<Program::kInputs>([&]<int kI>(Index<kI>) {
      constexpr int kOperand = kOperands[kI];
      if constexpr (kOperand < 2) {
        get<kI>(inputs) = widen(members[kOperand]);
      } else {
        Program::Input<kI>* type = nullptr;
        get<kI>(inputs) = widen(*at(call.tables[kOperand - 2], type, row, pair));
      }
    });
    const Program::Outputs outputs = Program::run(inputs, nullptr);
    members = {narrow<Element>(get<0>(outputs)), narrow<Element>(get<1>(outputs))};
  }
  if (part > 0 && uint64(slot) >= call.capacity)
    return report_index(*call.fault, call.op, slot, call.capacity);
  *at(call.targets[part], kElement, slot, first) = members[0];
  *at(call.targets[part], kElement, slot, second) = members[1];
}
