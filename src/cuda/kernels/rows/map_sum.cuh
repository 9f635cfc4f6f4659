#pragma once

// A program over [rows, columns] that reduces its columns. A line is a column of items, and its
// team adds up a split of the rows. The items of a row are added up within a warp.
//
// A reduced output's operand has a third stride, from split to split. If that is 0 there is one
// split, and the sum is the result; else it is stored unrounded, for `reduce` to finish.

#include "common/reduced_outputs.cuh"
#include "rows/item.cuh"

template <int kSlot>
using SumFor = ReducerOf<Program::WrittenAs<kSlot>>;
template <class Out>
using ColumnSums = Array<ReducedValue<Out>, kWidth>;

template <int kSlot>
__forceinline__ void store_row_sum(const MapSpace& space, const Teams& teams, const Member& me,
                                   const MapOperand& output, const Place& place, bool has_row,
                                   const ItemOf<Program::Output<kSlot>>& item) {
  using Out = Program::WrittenAs<kSlot>;
  ItemOf<Program::Output<kSlot>> terms;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    terms[i] = me.has_line && place.has(space, i) ? item[i] : FoldOf<Out>::identity();
  }
  const int lanes_log2 = min(teams.spacing_log2, 5);
  const int lanes = 1 << lanes_log2;
  const auto sum = SumFor<kSlot>::template finish<Compute<Program::Output<kSlot>>>(
      combine_lanes<SumFor<kSlot>>(reduce_terms<Out>(terms), 1, lanes));
  if (!has_row || !me.has_line || (threadIdx.x & (lanes - 1)) != 0) return;
  store_sum<Program::Output<kSlot>>(output, place.addresses[Program::kInputs + kSlot],
                                    me.inner >> lanes_log2, sum);
}

template <int kSlot>
__forceinline__ void store_column_sums(const MapSpace& space, const Teams& teams, const Member& me,
                                       const MapOperand& output, const Place& place,
                                       ColumnSums<Program::WrittenAs<kSlot>> values) {
  using T = Program::Output<kSlot>;
  values = combine_team<Several<SumFor<kSlot>, kWidth>, kThreads>(teams, values);
  __syncthreads();
  if (!me.has_line || me.rank != 0) return;

  ItemOf<T> sums;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) sums[i] = SumFor<kSlot>::template finish<Compute<T>>(values[i]);
  char* address = place.addresses[Program::kInputs + kSlot] + me.split * output.strides[kSplitAxis];
  if (output.strides[kSplitAxis] == 0) {
    scatter<T>(space, place, address, output.step, sums);
  } else {
    scatter<Compute<T>>(space, place, address, output.step, sums);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void map_sum(
    const __grid_constant__ MapSpace space, const __grid_constant__ Operands operands,
    const __grid_constant__ Program::Scalars scalars, const Teams teams) {
  const Member me(teams);
  Place top(operands);
  top.move(space, operands, kColumnAxis, me.inner);
  top.move(space, operands, kRowAxis, me.split * teams.split_extent);
  const int rows = min(teams.split_extent, teams.extent - me.split * teams.split_extent);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  Program::PerWritten<ColumnSums> sums;
  static_for<Program::kOutputs>([&]<int kSlot>(Index<kSlot>) {
    get<kSlot>(sums) = Several<SumFor<kSlot>, kWidth>::identity();
  });
#pragma unroll 1
  for (int done = 0; done < rows; done += kUnroll * me.team_size) {
    Place places[kUnroll];
    InputItems inputs[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      places[i] = top;
      places[i].move(space, operands, kRowAxis, min(done + i * me.team_size + me.rank, rows - 1));
      inputs[i] = load_inputs(space, operands, places[i]);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const bool has_row = done + i * me.team_size + me.rank < rows;
      const OutputItems outputs = evaluate(inputs[i], scalars);
      if (has_row && me.has_line) store_outputs(space, operands, places[i], outputs);
      static_for<Program::kOutputs>([&]<int kSlot>(Index<kSlot>) {
        if constexpr (Program::kReduced<kSlot> == Reduced::OverRows) {
#pragma unroll
          for (int j = 0; j < kWidth; ++j) {
            auto& sum = get<kSlot>(sums)[j];
            if (has_row)
              sum = SumFor<kSlot>::combine(sum, SumFor<kSlot>::lift(get<kSlot>(outputs)[j], 0));
          }
        } else if constexpr (Program::kReduced<kSlot> == Reduced::OverColumns) {
          store_row_sum<kSlot>(space, teams, me, operands[Program::kInputs + kSlot], places[i],
                               has_row, get<kSlot>(outputs));
        }
      });
    }
  }

  static_for<Program::kOutputs>([&]<int kSlot>(Index<kSlot>) {
    if constexpr (Program::kReduced<kSlot> == Reduced::OverRows) {
      store_column_sums<kSlot>(space, teams, me, operands[Program::kInputs + kSlot], top,
                               get<kSlot>(sums));
    }
  });
}
