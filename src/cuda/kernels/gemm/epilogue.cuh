#pragma once

// The epilogue of every kernel but Hopper's. A thread takes four neighbouring columns of every few
// rows, so that loads and stores coalesce, and the program is compiled a few times over rather than
// once for each accumulator.

#include "gemm/groups.cuh"

using Tile = TileAt<int64>;

constexpr int kThreads = Tiling::kWarpsDown * Tiling::kWarpsAcross * kWarpSize;
constexpr int kRun = 4;

template <class T>
struct alignas(sizeof(T) < 4 ? kRun * sizeof(T) : 16) Run {
  Pair<T> pairs[2];

  __forceinline__ Compute<T> operator[](int index) const { return pairs[index / 2][index % 2]; }
};

// The grid's x counts the tiles of a matrix, and y and z the batch, which they may overshoot.
__forceinline__ int64 batch_of_block() { return int64(blockIdx.z) * gridDim.y + blockIdx.y; }

using BlockWalk = GroupWalk<Tiling::kRows, Tiling::kColumns>;

__forceinline__ Tile tile_of_block(const Gemm& gemm) {
  if constexpr (Problem::kGroupsM) {
    return BlockWalk().locate<int64>(gemm, blockIdx.x, square_band(Tiling::kRows));
  }
  return locate_tile<int64, Tiling::kRows, Tiling::kColumns>(gemm, gemm.m, batch_of_block(),
                                                             blockIdx.x);
}

class BlockEpilogue {
 public:
  __forceinline__ BlockEpilogue(const Gemm& gemm, const Program::Scalars& scalars, const Tile& tile)
      : gemm_(gemm), scalars_(scalars), tile_(tile) {
    static_for<Program::kOutputs>([&]<int kO>(Index<kO>) {
#pragma unroll
      for (int j = 0; j < kRun; ++j) get<kO>(sums_[j]) = Fold<kO>::identity();
    });
  }

  // `accumulators(row, column)` gives a run of the tile. `scratch` is shared memory, 32 bytes a
  // thread, and is written only after every thread's last call of it.
  template <class Accumulators>
  __forceinline__ void run(const Accumulators& accumulators, void* scratch) {
    const int rows = min(int64(Tiling::kRows), tile_.row_end(gemm_) - tile_.row);
    Array<Array<Program::Inputs, kRun>, kRowsAtOnce> inputs;
    if constexpr (Program::kReduces<Reduced::OverColumns>) {
      run_in_step(accumulators, rows);
    } else if (tile_.column + column_ < gemm_.n) {
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) read_inputs<true>(0, inputs[i]);
#pragma unroll 1
      for (int row = first_row_; row < rows; row += kRowsAtOnce * kRowStep) {
        // An output may be an input, so the compiler would not move these loads above the stores.
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) read_inputs<false>(row + i * kRowStep, inputs[i]);
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) {
          const int this_row = row + i * kRowStep;
          if (this_row < rows) finish_run(this_row, inputs[i], accumulators(this_row, column_));
        }
      }
    }
    static_for<Program::kOutputs>([&]<int kO>(Index<kO>) {
      if constexpr (kOutputAccess<kO> == Access::OverRows) write_sums<kO>(scratch);
    });
  }

 private:
  static constexpr int kThreadsAcross = Tiling::kColumns / kRun;
  static constexpr int kRowStep = kThreads / kThreadsAcross;
  static constexpr int kRowsAtOnce =
      Tiling::kUnrollEpilogue && Tiling::kRows >= 4 * kRowStep ? 4 : 1;

  // A row's lanes exchange their terms, so none of a warp may leave the loop early.
  template <class Accumulators>
  __forceinline__ void run_in_step(const Accumulators& accumulators, int rows) {
    constexpr int kLanes = kThreadsAcross < kWarpSize ? kThreadsAcross : kWarpSize;
    const int64 columns = gemm_.n - tile_.column - column_;
    Array<Program::Inputs, kRun> inputs;
    read_inputs<true>(0, inputs);
#pragma unroll 1
    for (int row = first_row_; row - first_row_ < rows; row += kRowStep) {
      Array<Program::Outputs, kRun> outputs{};
      if (row < rows && columns > 0) {
        read_inputs<false>(row, inputs);
        outputs = finish_run(row, inputs, accumulators(row, column_));
      }
      static_for<Program::kOutputs>([&]<int kO>(Index<kO>) {
        if constexpr (kOutputAccess<kO> == Access::OverColumns) {
          using Out = Program::WrittenAs<kO>;
          Array<Compute<Program::Output<kO>>, kRun> terms;
#pragma unroll
          for (int j = 0; j < kRun; ++j) {
            terms[j] = j < columns ? get<kO>(outputs[j]) : Fold<kO>::identity();
          }
          const auto partial = finish_over_lanes<Out, kLanes>(reduce_terms<Out>(terms));
          if (threadIdx.x % kLanes == 0 && row < rows) {
            write_partial_of_row<kO, kLanes * kRun>(gemm_, tile_, row, column_, partial);
          }
        }
      });
    }
  }

  // Either the inputs that are the same in every row, or the others.
  template <bool kRowVectors>
  __forceinline__ void read_inputs(int row, Array<Program::Inputs, kRun>& inputs) const {
    static_for<Program::kInputs>([&]<int kI>(Index<kI>) {
      if constexpr (kInputAccess<kI> == Access::Accumulator ||
                    (kInputAccess<kI> == Access::Row) != kRowVectors) {
        return;
      } else if constexpr (kInputAccess<kI> == Access::Dense) {
        using T = Program::Input<kI>;
        const Run<T> run = *reinterpret_cast<const Run<T>*>(
            tile_.address<T>(gemm_.input(kI), min(tile_.row + row, gemm_.m - 1), 0) + tile_.column +
            column_);
#pragma unroll
        for (int j = 0; j < kRun; ++j) get<kI>(inputs[j]) = run[j];
      } else {
#pragma unroll
        for (int j = 0; j < kRun; ++j) {
          get<kI>(inputs[j]) =
              widen(read_input<kI>(gemm_, tile_, tile_.row + row, tile_.column + column_ + j));
        }
      }
    });
  }

  __forceinline__ Array<Program::Outputs, kRun> finish_run(
      int row, const Array<Program::Inputs, kRun>& inputs,
      const Array<Accumulator, kRun>& accumulators) {
    Array<Program::Outputs, kRun> outputs;
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      outputs[j] = run_epilogue(inputs[j], scalars_, accumulators[j]);
    }
    static_for<Program::kOutputs>([&]<int kO>(Index<kO>) {
      using T = Program::Output<kO>;
      if constexpr (kOutputAccess<kO> == Access::Dense) {
        T* first = tile_.address<T>(gemm_.output(kO), tile_.row + row, 0) + tile_.column + column_;
        *reinterpret_cast<Run<T>*>(first) = {Pair<T>::of(get<kO>(outputs[0]), get<kO>(outputs[1])),
                                             Pair<T>::of(get<kO>(outputs[2]), get<kO>(outputs[3]))};
      } else {
#pragma unroll
        for (int j = 0; j < kRun; ++j) {
          if constexpr (kOutputAccess<kO> == Access::OverRows) {
            get<kO>(sums_[j]) = Fold<kO>::combine(get<kO>(sums_[j]), get<kO>(outputs[j]));
          } else if constexpr (kOutputAccess<kO> == Access::Strided) {
            write_output<kO>(gemm_, tile_, tile_.row + row, tile_.column + column_ + j,
                             get<kO>(outputs[j]));
          }
        }
      }
    });
    return outputs;
  }

  template <int kSlot>
  __forceinline__ void write_sums(void* scratch) const {
    using T = Compute<Program::Output<kSlot>>;
    T* sums = static_cast<T*>(scratch);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kRun; ++j) sums[threadIdx.x * kRun + j] = get<kSlot>(sums_[j]);
    __syncthreads();
    for (int column = threadIdx.x; column < Tiling::kColumns; column += kThreads) {
      T sum = Fold<kSlot>::identity();
      for (int row = 0; row < kRowStep; ++row) {
        sum = Fold<kSlot>::combine(sum, sums[row * Tiling::kColumns + column]);
      }
      write_partial_sum<kSlot, Tiling::kRows>(gemm_, tile_, column, sum);
    }
  }

  const Gemm& gemm_;
  const Program::Scalars& scalars_;
  const Tile& tile_;
  const int first_row_ = threadIdx.x / kThreadsAcross;
  const int column_ = threadIdx.x % kThreadsAcross * kRun;
  Array<Program::Outputs, kRun> sums_;
};
