#pragma once

// The epilogue of the Hopper kernel, on the accumulators where they are. Each warp works through
// its rows in chunks, on its own: dense inputs arrive in a ring of buffers in shared memory, and
// dense outputs leave through another, both by TMA. Outputs that TMA cannot address are staged
// there too, so that the warp can store neighbouring elements together.

#include "gemm/sm90_tile.cuh"

constexpr int kChunkRows = 16;
constexpr int kChunkColumns = Tiling::kChunkColumns;
constexpr int kChunksAcross = Tiling::kColumns / kChunkColumns;
constexpr int kChunks = kRowBlocks * kChunksAcross;
// A thread's pairs of a chunk, arranged as in `BlockSums`.
constexpr int kChunkPairs = kChunkColumns / 4;

template <int kSlot>
constexpr bool kIsStaged = kOutputAccess<kSlot> == Access::Strided &&
                           sizeof(Program::Output<kSlot>) <= 4;
template <int kSlot>
constexpr bool kIsBuffered = kOutputAccess<kSlot> == Access::Dense || kIsStaged<kSlot>;

template <class T>
using ChunkPairs = Array<Pair<T>, kChunkPairs>;

// A chunk in shared memory, with the swizzle that is as wide as its rows.
template <class T>
struct ChunkBuffer {
  static constexpr int kRowBytes = kChunkColumns * sizeof(T);

  char* bytes;

  __forceinline__ char* at(int row, int column) const {
    return bytes + swizzled_offset<kRowBytes>(row, column * int(sizeof(T)));
  }

  // This lane's row of the four matrices that hold the pairs from `pair`.
  __forceinline__ uint32 matrix_row(int pair) const {
    return ptx::shared_address(at(lane_id() % 16, lane_id() / 16 * 8 + pair * 4));
  }

  __forceinline__ void read(ChunkPairs<T>& pairs) const {
#pragma unroll
    for (int pair = 0; pair < kChunkPairs; pair += sizeof(T) == 2 ? 4 : 1) {
      if constexpr (sizeof(T) == 2) {
        const Array<uint32, 4> words = ptx::ldmatrix<false>(matrix_row(pair));
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[pair + i].bits = words[i];
      } else {
        pairs[pair] = *reinterpret_cast<Pair<T>*>(at(row_of_pair(pair), column_of_pair(pair)));
      }
    }
  }

  __forceinline__ void write(const ChunkPairs<T>& pairs) const {
#pragma unroll
    for (int pair = 0; pair < kChunkPairs; pair += sizeof(T) == 2 ? 4 : 1) {
      if constexpr (sizeof(T) == 2) {
        ptx::stmatrix(matrix_row(pair), {pairs[pair].bits, pairs[pair + 1].bits,
                                         pairs[pair + 2].bits, pairs[pair + 3].bits});
      } else {
        *reinterpret_cast<Pair<T>*>(at(row_of_pair(pair), column_of_pair(pair))) = pairs[pair];
      }
    }
  }
};

// The shared memory that the inputs and outputs before one take, as `buffers` in a warp's ring or
// as `vectors` of a consumer.
struct Footprint {
  int buffers = 0;
  int vectors = 0;
  int transferred = 0;

  constexpr Footprint plus(Access access, int bytes, int widened_bytes) const {
    const int chunk = access == Access::Dense ? kChunkRows * kChunkColumns * bytes : 0;
    const int values = access == Access::Row        ? Tiling::kColumns
                       : access == Access::Column   ? kConsumerRows
                       : access == Access::OverRows ? 4 * Tiling::kColumns
                                                    : 0;
    return {buffers + ceil_div(chunk, 1024) * 1024, vectors + values * widened_bytes,
            transferred + chunk};
  }
};

template <int kSlot>
constexpr Footprint kBeforeInput =
    kBeforeInput<kSlot - 1>.plus(kInputAccess<kSlot - 1>, sizeof(Program::Input<kSlot - 1>),
                                 sizeof(Compute<Program::Input<kSlot - 1>>));
template <>
constexpr Footprint kBeforeInput<0>{};
template <int kSlot>
constexpr Footprint kBeforeOutput = kBeforeOutput<kSlot - 1>.plus(
    kIsBuffered<kSlot - 1> ? Access::Dense : kOutputAccess<kSlot - 1>,
    sizeof(Program::Output<kSlot - 1>), sizeof(Compute<Program::Output<kSlot - 1>>));
template <>
constexpr Footprint kBeforeOutput<0>{};

constexpr int kInputBytes = kBeforeInput<Program::kInputs>.buffers;
constexpr int kOutputBytes = kBeforeOutput<Program::kOutputs>.buffers;
constexpr int kWarpBufferBytes =
    Tiling::kInputBuffers * kInputBytes + Tiling::kOutputBuffers * kOutputBytes;
constexpr int kInputVectorBytes = kBeforeInput<Program::kInputs>.vectors;
constexpr int kVectorBytes = kInputVectorBytes + kBeforeOutput<Program::kOutputs>.vectors;

// One thread's part in the epilogues of its consumer's tiles.
class WarpEpilogue {
 public:
  template <class T>
  using VectorShare = Array<T, 2>;
  // This thread's share of each row or column vector, which it holds during the main loop.
  using Vectors = Program::PerInput<VectorShare>;

  // `buffers` and `arrived` are the warp's own, `vectors` and the named `barrier` its consumer's.
  __forceinline__ WarpEpilogue(const Gemm& gemm, const Program::Scalars& scalars,
                               const TensorMaps& maps, int warp, char* buffers, uint64* arrived,
                               char* vectors, int barrier)
      : gemm_(gemm),
        scalars_(scalars),
        maps_(maps),
        warp_(warp),
        buffers_(buffers),
        arrived_(arrived),
        vectors_(vectors),
        barrier_(barrier) {}

  __forceinline__ Vectors fetch_vectors(const Tile& tile) const {
    Vectors vectors;
    for_each_vector_element([&]<int kI>(Index<kI>, int share, int index) {
      get<kI>(vectors)[share] = read_input<kI>(gemm_, tile, tile.row + index, tile.column + index);
    });
    return vectors;
  }

  // Fills the ring with the first chunks of the dense inputs. Bringing the rest into the L2 holds
  // up the producer's loads, and so pays only if no main loop will hide this epilogue.
  __forceinline__ void request_inputs(const Tile& tile, bool is_hidden) const {
    if (kInputBytes == 0 || !ptx::elect_sync()) return;
    InputCursor cursor = input_cursor_;
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk, cursor.advance()) {
      if (chunk < Tiling::kInputBuffers) {
        load_chunk(tile, chunk, cursor.slot);
      } else if (!is_hidden) {
        for_each_input<Access::Dense>([&]<int kI>(Index<kI>) {
          ptx::tma_prefetch(maps_.input<kI>(), coordinates(gemm_.input(kI), tile, chunk));
        });
      }
    }
  }

  // With `halved`, only the first block of rows is this consumer's.
  __forceinline__ void run(const Tile& tile, const Vectors& vectors, TileSums& sums, bool halved) {
    publish_vectors(vectors);
    RowTotals row_totals{};
    constexpr int kUnrolled = Tiling::kUnrollEpilogue ? kChunks : 1;
#pragma unroll kUnrolled
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (halved && chunk == kChunksAcross) break;
      finish_chunk(tile, chunk, pick(sums, chunk), row_totals);
    }
    write_column_sums(tile);
  }

  // Shared memory must outlive the stores from it.
  __forceinline__ void drain() const {
    if (ptx::elect_sync()) ptx::tma_store_wait<0>();
  }

 private:
  using InputCursor = RingCursor<Tiling::kInputBuffers>;
  using ChunkSums = Array<Accumulator, 2 * kChunkPairs>;
  template <class T>
  using ColumnSums = Array<Compute<T>, kChunkPairs>;
  template <class T>
  using RowTerms = PerRow<Array<Compute<T>, kChunkPairs>>;
  template <class Out>
  using RowTotal = PerRow<ReducedValue<Out>>;
  using RowTotals = Program::PerWritten<RowTotal>;

  template <Access kAccess, class Body>
  static __forceinline__ void for_each_input(const Body& body) {
    static_for<Program::kInputs>([&]<int kI>(Index<kI> slot) {
      if constexpr (kInputAccess<kI> == kAccess) body(slot);
    });
  }

  template <Access kAccess, class Body>
  static __forceinline__ void for_each_output(const Body& body) {
    static_for<Program::kOutputs>([&]<int kO>(Index<kO> slot) {
      if constexpr (kOutputAccess<kO> == kAccess) body(slot);
    });
  }

  template <class Body>
  static __forceinline__ void for_each_vector_element(const Body& body) {
    const auto each_share = [&](auto slot, int length) {
#pragma unroll
      for (int share = 0; share < 2; ++share) {
        const int index = share * kWarpgroupSize + threadIdx.x % kWarpgroupSize;
        if (index < length) body(slot, share, index);
      }
    };
    for_each_input<Access::Row>([&](auto slot) { each_share(slot, Tiling::kColumns); });
    for_each_input<Access::Column>([&](auto slot) { each_share(slot, kConsumerRows); });
  }

  // Registers cannot be indexed, so a loop that is not unrolled branches to a copy of its chunk.
  static __forceinline__ ChunkSums pick(TileSums& sums, int chunk) {
    ChunkSums picked;
#pragma unroll
    for (int each = 0; each < kChunks; ++each) {
      if (each != chunk) continue;
#pragma unroll
      for (int i = 0; i < 2 * kChunkPairs; ++i) {
        picked[i] = sums[each / kChunksAcross][each % kChunksAcross * 2 * kChunkPairs + i];
        if constexpr (!Tiling::kUnrollEpilogue) ptx::pin(picked[i]);
      }
    }
    return picked;
  }

  __forceinline__ int row_of(int chunk) const {
    return chunk / kChunksAcross * 64 + warp_ * kChunkRows;
  }
  static __forceinline__ int column_of(int chunk) { return chunk % kChunksAcross * kChunkColumns; }

  __forceinline__ ptx::Coordinates coordinates(const Operand& operand, const Tile& tile,
                                               int chunk) const {
    return coordinates_of(operand, tile, tile.column + column_of(chunk), tile.row + row_of(chunk));
  }

  template <int kSlot>
  __forceinline__ ChunkBuffer<Program::Input<kSlot>> input_buffer(int ring_slot) const {
    return {buffers_ + ring_slot * kInputBytes + Index<kBeforeInput<kSlot>.buffers>::value};
  }

  template <int kSlot>
  __forceinline__ ChunkBuffer<Program::Output<kSlot>> output_buffer() const {
    return {buffers_ + Tiling::kInputBuffers * kInputBytes + output_cursor_.slot * kOutputBytes +
            Index<kBeforeOutput<kSlot>.buffers>::value};
  }

  template <int kSlot>
  __forceinline__ auto* input_vector() const {
    return static_cast<Compute<Program::Input<kSlot>>*>(
        __builtin_assume_aligned(vectors_ + Index<kBeforeInput<kSlot>.vectors>::value, 16));
  }

  // A row of sums for each warp.
  template <int kSlot>
  __forceinline__ auto* warp_sums(int warp) const {
    char* first = vectors_ + kInputVectorBytes + Index<kBeforeOutput<kSlot>.vectors>::value;
    return reinterpret_cast<Compute<Program::Output<kSlot>>*>(first) + warp * Tiling::kColumns;
  }

  __forceinline__ void load_chunk(const Tile& tile, int chunk, int ring_slot) const {
    ptx::mbarrier_arrive_expect_tx(arrived_[ring_slot],
                                   Index<kBeforeInput<Program::kInputs>.transferred>::value);
    for_each_input<Access::Dense>([&]<int kI>(Index<kI>) {
      ptx::tma_load(ptx::shared_address(input_buffer<kI>(ring_slot).bytes), maps_.input<kI>(),
                    coordinates(gemm_.input(kI), tile, chunk), arrived_[ring_slot]);
    });
  }

  __forceinline__ void publish_vectors(const Vectors& vectors) const {
    if (kVectorBytes > 0) ptx::barrier_sync(barrier_, kWarpgroupSize);
    for_each_vector_element([&]<int kI>(Index<kI>, int share, int index) {
      input_vector<kI>()[index] = widen(get<kI>(vectors)[share]);
    });
    if (kInputVectorBytes > 0) ptx::barrier_sync(barrier_, kWarpgroupSize);
  }

  __forceinline__ void finish_chunk(const Tile& tile, int chunk, const ChunkSums& sums,
                                    RowTotals& row_totals) {
    Program::PerInput<ChunkPairs> inputs;
    if constexpr (kInputBytes > 0) {
      ptx::mbarrier_wait(arrived_[input_cursor_.slot], input_cursor_.parity);
      for_each_input<Access::Dense>(
          [&]<int kI>(Index<kI>) { input_buffer<kI>(input_cursor_.slot).read(get<kI>(inputs)); });
    }
    Program::PerOutput<ChunkPairs> outputs;
    Program::PerOutput<ColumnSums> column_sums;
    Program::PerOutput<RowTerms> row_terms;
#pragma unroll
    for (int pair = 0; pair < kChunkPairs; ++pair) {
      const int row = row_of(chunk) + row_of_pair(pair);
      const int column = column_of(chunk) + column_of_pair(pair);
      Array<Program::Outputs, 2> results;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        results[i] = run_epilogue(gather(tile, inputs, pair, i, row, column + i), scalars_,
                                  sums[2 * pair + i]);
      }
      scatter(tile, results, pair, row, column, outputs, column_sums);
      for_each_output<Access::OverColumns>([&]<int kO>(Index<kO>) {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          get<kO>(row_terms)[pair % 2][pair / 2 * 2 + i] = get<kO>(results[i]);
      });
    }
    for_each_output<Access::OverColumns>([&]<int kO>(Index<kO>) {
      reduce_along_rows<kO>(tile, chunk, get<kO>(row_terms), get<kO>(row_totals));
    });
    exchange_buffers(tile, chunk, outputs);
    for_each_output<Access::OverRows>(
        [&]<int kO>(Index<kO>) { add_down_warp<kO>(chunk, get<kO>(column_sums)); });
  }

  // The inputs of element `i` of a pair, which is at `row` and `column` of the tile.
  __forceinline__ Program::Inputs gather(const Tile& tile, Program::PerInput<ChunkPairs>& dense,
                                         int pair, int i, int row, int column) const {
    Program::Inputs inputs;
    static_for<Program::kInputs>([&]<int kI>(Index<kI>) {
      if constexpr (kInputAccess<kI> == Access::Dense) {
        get<kI>(inputs) = get<kI>(dense)[pair][i];
      } else if constexpr (kInputAccess<kI> == Access::Strided) {
        get<kI>(inputs) = widen(read_input<kI>(gemm_, tile, tile.row + row, tile.column + column));
      } else if constexpr (kInputAccess<kI> != Access::Accumulator) {
        get<kI>(inputs) = input_vector<kI>()[kInputAccess<kI> == Access::Row ? column : row];
      }
    });
    return inputs;
  }

  __forceinline__ void scatter(const Tile& tile, Array<Program::Outputs, 2>& results, int pair,
                               int row, int column, Program::PerOutput<ChunkPairs>& dense,
                               Program::PerOutput<ColumnSums>& column_sums) const {
    static_for<Program::kOutputs>([&]<int kO>(Index<kO>) {
      if constexpr (kIsBuffered<kO>) {
        get<kO>(dense)[pair] =
            Pair<Program::Output<kO>>::of(get<kO>(results[0]), get<kO>(results[1]));
      }
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      for_each_output<Access::Strided>([&]<int kO>(Index<kO>) {
        if constexpr (!kIsStaged<kO>) {
          write_output<kO>(gemm_, tile, tile.row + row, tile.column + column + i,
                           get<kO>(results[i]));
        }
      });
      for_each_output<Access::OverRows>([&]<int kO>(Index<kO>) {
        auto& sum = get<kO>(column_sums)[pair / 2 * 2 + i];
        if (pair % 2 == 0) sum = Fold<kO>::identity();
        if (tile.row + row < int(gemm_.m))
          sum = pair % 2 == 0 ? get<kO>(results[i]) : Fold<kO>::combine(sum, get<kO>(results[i]));
      });
    }
  }

  // Sends this chunk's outputs off, and asks for a later chunk's inputs in place of this one's.
  __forceinline__ void exchange_buffers(const Tile& tile, int chunk,
                                        Program::PerOutput<ChunkPairs>& outputs) {
    if (ptx::elect_sync()) ptx::tma_store_wait<Tiling::kOutputBuffers - 1>();
    __syncwarp();
    static_for<Program::kOutputs>([&]<int kO>(Index<kO>) {
      if constexpr (kIsBuffered<kO>) output_buffer<kO>().write(get<kO>(outputs));
    });
    ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::elect_sync()) {
      if (kInputBytes > 0 && chunk + Tiling::kInputBuffers < kChunks) {
        load_chunk(tile, chunk + Tiling::kInputBuffers, input_cursor_.slot);
      }
      for_each_output<Access::Dense>([&]<int kO>(Index<kO>) {
        const ptx::Coordinates at = coordinates(gemm_.output(kO), tile, chunk);
        ptx::tma_store(maps_.output<kO>(),
                       Problem::kGroupsM ? ragged_coordinates(tile, at.x, at.y) : at,
                       ptx::shared_address(output_buffer<kO>().bytes));
      });
      ptx::tma_store_commit();
    }
    static_for<Program::kOutputs>([&]<int kO>(Index<kO>) {
      if constexpr (kIsStaged<kO>) store_staged<kO>(tile, chunk);
    });
    input_cursor_.advance();
    output_cursor_.advance();
  }

  // Lanes run along the rows, or down the columns of an output that is transposed.
  template <int kSlot>
  __forceinline__ void store_staged(const Tile& tile, int chunk) const {
    using T = Program::Output<kSlot>;
    const Matrix& matrix = gemm_.output(kSlot).matrix;
    const int top = tile.row + row_of(chunk), left = tile.column + column_of(chunk);
    const int rows = min(int(tile.row_end(gemm_)) - top, kChunkRows);
    const int columns = min(int(gemm_.n) - left, kChunkColumns);
    T* first = tile.address<T>(gemm_.output(kSlot), top, left);
    const auto staged = [&](int row, int column) {
      return *reinterpret_cast<const T*>(output_buffer<kSlot>().at(row, column));
    };
    if (matrix.row_stride == 1) {
      const int row = lane_id() % kChunkRows;
#pragma unroll 1
      for (int column = lane_id() / kChunkRows; column < columns; column += 2) {
        if (row < rows) first[row + column * matrix.column_stride] = staged(row, column);
      }
      return;
    }
#pragma unroll 1
    for (int column = lane_id(); column < columns; column += kWarpSize) {
      T values[kChunkRows];
#pragma unroll
      for (int row = 0; row < kChunkRows; ++row) values[row] = staged(row, column);
      T* target = first + column * matrix.column_stride;
#pragma unroll
      for (int row = 0; row < kChunkRows; ++row, target += matrix.row_stride) {
        if (row < rows) *target = values[row];
      }
    }
  }

  // A quad holds whole rows of the tile, so nothing passes between warps.
  template <int kSlot, class Terms, class Totals>
  __forceinline__ void reduce_along_rows(const Tile& tile, int chunk, Terms& terms,
                                         Totals& totals) const {
    using Out = Program::WrittenAs<kSlot>;
    using Reducer = ReducerOf<Out>;
    // It depends on the row, or ptxas would keep each column's test in a register for the next.
    const int columns = tile.row + row_of(chunk) < int(gemm_.m) ? int(gemm_.n) - tile.column : 0;
    const int inside = columns - column_of(chunk) - column_of_pair(0);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      ReducedValue<Out> total = chunk % kChunksAcross == 0 ? Reducer::identity() : totals[row];
#pragma unroll
      for (int i = 0; i < kChunkPairs; ++i) {
        const bool is_inside = i / 2 * 8 + i % 2 < inside;
        if constexpr (Out::kOp == ReduceOp::LogSumExp) {
          if (!is_inside) terms[row][i] = Fold<kSlot>::identity();
        } else if (is_inside) {
          total = Reducer::combine(total, terms[row][i]);
        }
      }
      if constexpr (Out::kOp == ReduceOp::LogSumExp) {
        total = Reducer::combine(total, reduce_terms<Out>(terms[row]));
      }
      // Else all the terms would stay in registers until the last chunk.
      auto words = bit_cast<Array<uint32, sizeof(total) / 4>>(total);
#pragma unroll
      for (uint32& word : words.items) ptx::pin(word);
      totals[row] = bit_cast<ReducedValue<Out>>(words);
    }
    if (chunk % kChunksAcross != kChunksAcross - 1) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto partial = finish_over_lanes<Out, 4>(totals[row]);
      if (lane_id() % 4 == 0) {
        write_partial_of_row<kSlot, Tiling::kColumns>(gemm_, tile, row_of(chunk) + row_of_pair(row),
                                                      0, partial);
      }
    }
  }

  // Eight lanes hold the same eight columns. In each of three rounds a lane keeps half of its
  // columns and hands the rest to a partner, which leaves it with the whole sum of one.
  template <int kSlot, class Sums>
  __forceinline__ void add_down_warp(int chunk, Sums& sums) const {
    const int mine = lane_id() / 4;
#pragma unroll
    for (int first = 0; first < kChunkPairs; first += 8) {
#pragma unroll
      for (int half = 4; half > 0; half /= 2) {
#pragma unroll
        for (int i = first; i < first + half; ++i) {
          const bool keeps_upper = (mine & half) != 0;
          const auto handed = keeps_upper ? sums[i] : sums[i + half];
          sums[i] = Fold<kSlot>::combine(keeps_upper ? sums[i + half] : sums[i],
                                         __shfl_xor_sync(~0u, handed, 4 * half));
        }
      }
      auto& total =
          warp_sums<kSlot>(warp_)[column_of(chunk) + column_of_pair(first + mine) + mine % 2];
      total = chunk < kChunksAcross ? sums[first] : Fold<kSlot>::combine(total, sums[first]);
    }
  }

  __forceinline__ void write_column_sums(const Tile& tile) const {
    if (Program::kReduces<Reduced::OverRows>) ptx::barrier_sync(barrier_, kWarpgroupSize);
    for_each_output<Access::OverRows>([&]<int kO>(Index<kO>) {
      for (int column = threadIdx.x % kWarpgroupSize; column < Tiling::kColumns;
           column += kWarpgroupSize) {
        const auto of_two = [&](int warp) {
          return Fold<kO>::combine(warp_sums<kO>(warp)[column], warp_sums<kO>(warp + 1)[column]);
        };
        const auto sum = Fold<kO>::combine(of_two(0), of_two(2));
        write_partial_sum<kO, kConsumerRows>(gemm_, tile, column, sum);
      }
    });
  }

  const Gemm& gemm_;
  const Program::Scalars& scalars_;
  const TensorMaps& maps_;
  const int warp_;
  char* const buffers_;
  uint64* const arrived_;
  char* const vectors_;
  const int barrier_;
  InputCursor input_cursor_;
  RingCursor<Tiling::kOutputBuffers> output_cursor_;
};
