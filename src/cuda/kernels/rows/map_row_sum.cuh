#pragma once

// A program over [rows, columns] that reduces only along its rows. A line is a row of items, and
// its team adds up a split of it. Reduced outputs are stored as in map_sum.cuh. The source also
// defines `kMostThreads`, for a block.

#include "common/reduced_outputs.cuh"
#include "rows/item.cuh"

extern "C" __global__ __launch_bounds__(kMostThreads, 1) void map_row_sum(
    const __grid_constant__ MapSpace space, const __grid_constant__ Operands operands,
    const __grid_constant__ Program::Scalars scalars, const Teams teams) {
  const Member me(teams);
  Place start(operands);
  start.move(space, operands, kRowAxis, me.outer);
  start.move(space, operands, kColumnAxis, me.split * teams.split_extent);
  const int items =
      me.has_line ? min(teams.split_extent, teams.extent - me.split * teams.split_extent) : 0;
  wait_for_earlier_kernels();
  let_next_kernel_start();

  Program::PerWritten<ReducedValue> sums;
  static_for<Program::kOutputs>([&]<int kSlot>(Index<kSlot>) {
    get<kSlot>(sums) = ReducerOf<Program::WrittenAs<kSlot>>::identity();
  });
#pragma unroll 1
  for (int first = me.rank; first < items; first += kUnroll * me.team_size) {
    Place places[kUnroll];
    InputItems inputs[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      places[i] = start;
      places[i].move(space, operands, kColumnAxis, min(first + i * me.team_size, items - 1));
      inputs[i] = load_inputs(space, operands, places[i]);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const bool has_item = first + i * me.team_size < items;
      OutputItems outputs = evaluate(inputs[i], scalars);
      if (has_item) store_outputs(space, operands, places[i], outputs);
      static_for<Program::kOutputs>([&]<int kSlot>(Index<kSlot>) {
        if constexpr (Program::kReduced<kSlot> != Reduced::None) {
          using Out = Program::WrittenAs<kSlot>;
          auto& terms = get<kSlot>(outputs);
#pragma unroll
          for (int j = 0; j < kWidth; ++j) {
            if (!places[i].has(space, j)) terms[j] = FoldOf<Out>::identity();
          }
          if (has_item)
            get<kSlot>(sums) = ReducerOf<Out>::combine(get<kSlot>(sums), reduce_terms<Out>(terms));
        }
      });
    }
  }

  static_for<Program::kOutputs>([&]<int kSlot>(Index<kSlot>) {
    if constexpr (Program::kReduced<kSlot> != Reduced::None) {
      using T = Program::Output<kSlot>;
      using Reducer = ReducerOf<Program::WrittenAs<kSlot>>;
      const auto sum = Reducer::template finish<Compute<T>>(
          combine_team<Reducer, kMostThreads>(teams, get<kSlot>(sums)));
      __syncthreads();
      if (!me.has_line || me.rank != 0) return;
      store_sum<T>(operands[Program::kInputs + kSlot], start.addresses[Program::kInputs + kSlot],
                   me.split, sum);
    }
  });
}
