#pragma once

// The streaming kernel's operands on their way through shared memory: `Tiling::kDepth` of K, of the
// tile's rows of A and of `kLines` rows of the weight. That is dense, or the host defines `Format`.
// Lines past an edge keep whatever is there, which reaches only their own sums.

#include "common/block_reader.cuh"
#include "common/fragment.cuh"
#include "common/tile.cuh"
#include "gemm/epilogue.cuh"

// The part of K that one warp takes of each stage. It is whole blocks of every format.
constexpr int kChunk = 256;
constexpr int kChunks = Tiling::kDepth / kChunk;
// A tile of a pair has the first GEMM's lines, and then its own.
constexpr int kLines = 16 * Tiling::kWarpsAcross;
constexpr int kMatrices = kLines / Tiling::kColumns;

// A tile's part of an operand in global memory. All but `count` are in bytes.
struct Lines {
  const char* first;
  int64 stride;
  int count;
  // What is left of each along K.
  int length;

  __forceinline__ Lines after(int bytes) const {
    return {first + bytes, stride, count, length - bytes};
  }
};

template <int kLineCount>
struct DensePanel {
  static constexpr int bytes_of(int k) { return k * sizeof(Element); }

  using Chunk = SwizzledTile<Element, kLineCount, kChunk>;
  Chunk chunks[kChunks];

  // Into `kCount` lines from `first_line`. Zeros follow the end of K.
  template <int kCount>
  __forceinline__ void copy(const Lines& lines, int first_line) {
    constexpr int kPieces = bytes_of(Tiling::kDepth) / 16;
    constexpr int kLanes = kPieces < kThreads ? kPieces : kThreads;
    constexpr int kLineStep = kThreads / kLanes;
    constexpr int kPiece = 16 / sizeof(Element);
    const uint32 my_line = threadIdx.x / kLanes, my_k = threadIdx.x % kLanes * kPiece;
    const char* source = lines.first + my_line * lines.stride + bytes_of(my_k);
    uint32 target = chunks[my_k / kChunk].address(my_line, my_k % kChunk);
    int count = lines.count - my_line, length = lines.length - bytes_of(my_k);
    ptx::pin(target);
    ptx::pin(count);
    ptx::pin(length);
#pragma unroll
    for (int line = 0; line < kCount; line += kLineStep) {
#pragma unroll
      for (int k = 0; k < Tiling::kDepth; k += kLanes * kPiece) {
        if (line >= count) continue;
        ptx::cp_async_part(
            Chunk::moved(target, first_line + line, k % kChunk) + k / kChunk * sizeof(Chunk),
            source + bytes_of(k), min(max(length - bytes_of(k), 0), 16));
      }
      source = ptx::opaque(source + kLineStep * lines.stride);
    }
  }

  // A chunk of a warp's 16 lines.
  class Reader {
   public:
    __forceinline__ Reader(const DensePanel& panel, const Lines&, int first_line, int chunk)
        : tile_(panel.chunks[chunk]),
          first_line_(first_line),
          first_(tile_.address(first_line + lane_id() % 16, lane_id() / 16 * 8)) {
      ptx::pin(first_);
    }

    // The thread's two float32s among the eight from `k`, in one of its two rows.
    __forceinline__ float2 pair(int row, int k) const {
      return tile_.template at<float2>(first_line_ + row_of_pair(row), k + column_of_pair(0));
    }

    template <int kDepth>
    __forceinline__ OperandFragment<kDepth> operand(int k) const {
      OperandFragment<kDepth> words;
#pragma unroll
      for (int i = 0; i < kDepth / 16; ++i) {
        words.slices[i] = ptx::ldmatrix<false>(Chunk::moved(first_, 0, k + 16 * i));
      }
      return words;
    }

   private:
    const Chunk& tile_;
    int first_line_;
    uint32 first_;
  };
};

// For lines that may start anywhere.
template <class AnyFormat, int kExtent = Tiling::kDepth>
struct alignas(16) BlockPanel {
  // The host sees to it that 32 bits reach a tile's blocks.
  using Offset = Conditional<kSame<AnyFormat, Dense>, int64, uint32>;

  static constexpr int bytes_of(uint32 k) { return k / AnyFormat::kSize * AnyFormat::kBytes; }

  static constexpr int kLineBytes = kExtent / AnyFormat::kSize * AnyFormat::kBytes;
  // Otherwise the aligned pieces around a line are copied, so it keeps its place among 16 bytes.
  static constexpr bool kIsAligned = Problem::B::kCopyBytes == 16 && kLineBytes % 16 == 0;
  static constexpr int kPieces = kIsAligned ? kLineBytes / 16 : ceil_div(kLineBytes + 15, 16);

  // An odd number of pieces spreads eight lines over the banks.
  uint8 bytes[kLines][16 * (kPieces | 1)];

  // The same as a DensePanel's, by a team of threads. Zeros are weights of 0 in every format.
  template <int kCount, int kTeam = kThreads>
  __forceinline__ void copy(const Lines& lines, int first_line) {
    const uint32 rank = kTeam == kThreads ? threadIdx.x : threadIdx.x % kTeam;
    uint32 first_target = ptx::shared_address(bytes[first_line]);
    ptx::pin(first_target);
    const auto copy_piece = [&](uint32 index, bool may_end) {
      if (index >= lines.count * kPieces) return;
      const uint32 line = index / kPieces, place = index % kPieces * 16;
      const uint32 target = first_target + 16 * index + (kPieces % 2 == 0 ? 16 * line : 0);
      const char* source = lines.first + (line * Offset(lines.stride) + place);
      const int lead = lead_of(source);
      ptx::cp_async_part(target, source - lead,
                         may_end ? min(max(lines.length + lead - int(place), 0), 16) : 16);
    };
    if (lines.length >= 16 * kPieces) {
#pragma unroll
      for (int index = 0; index < kCount * kPieces; index += kTeam) {
        copy_piece(index + rank, false);
      }
    } else {
#pragma unroll 1
      for (int index = rank; index < kCount * kPieces; index += kTeam) {
        copy_piece(index, true);
      }
    }
  }

  class Reader {
   public:
    __forceinline__ Reader(const BlockPanel& panel, const Lines& lines, int first_line, int chunk)
        : Reader([&](int row) {
            const uint32 line = first_line + row_of_pair(row);
            return panel.bytes[line] + chunk * bytes_of(kChunk) +
                   lead_of(lines.first + line % Tiling::kColumns * Offset(lines.stride));
          }) {}

    // The thread's two weights among the eight from `k`, in one of its two rows.
    __forceinline__ float2 pair(int row, int k) const {
      return block_at(row, k).pair(k % AnyFormat::kSize, column_of_pair(0));
    }

    template <int kDepth>
    __forceinline__ OperandFragment<kDepth> operand(int k) const {
      OperandFragment<kDepth> words;
      PerRow<uint32> terms;
#pragma unroll
      for (int i = 0; i < kDepth / 4; ++i) {
        const int row = i % 2, first = k + i / 2 * 8;
        uint32& word = words.slices[i / 4][i % 4];
        if constexpr (kSame<AnyFormat, Dense>) {
          const auto* weights = reinterpret_cast<const uint16*>(rows_[row]) + column_of_pair(0);
          word = __byte_perm(weights[first], weights[first + 1], 0x5410);
        } else if constexpr (rounds_terms()) {
          const int group = first / AnyFormat::kGroup;
          if (first % AnyFormat::kGroup == 0)
            terms[row] = __shfl_sync(~0u, terms_[group / 4][row], lane_id() / 4 * 4 + group % 4);
          word = block_at(row, first)
                     .template rounded_pair<Element>(first % AnyFormat::kSize, column_of_pair(0),
                                                     terms[row]);
        } else {
          const float2 weights = pair(row, first);
          word = narrow_pair<Element>(weights.x, weights.y);
        }
      }
      return words;
    }

   private:
    using Block = Conditional<kSame<AnyFormat, Dense>, const uint8*, BlockReader<AnyFormat>>;

    explicit __forceinline__ Reader(const auto& start_of)
        : rows_{start_of(0), start_of(1)}, first_{Block(rows_[0]), Block(rows_[1])} {
      if constexpr (rounds_terms()) {
        constexpr uint32 kGroups = AnyFormat::kSize / AnyFormat::kGroup;
#pragma unroll
        for (int i = 0; i < kChunk / AnyFormat::kGroup / 2; ++i) {
          const uint32 group = i / 2 * 4 + uint32(lane_id()) % 4;
          terms_[i / 2][i % 2] = block_at(i % 2, group / kGroups * AnyFormat::kSize)
                                     .template rounded_terms<Element>(group % kGroups);
        }
      }
    }

    static constexpr bool rounds_terms() {
      if constexpr (kSame<AnyFormat, Dense>) {
        return false;
      } else {
        return kIsHalf<Element> && !Problem::kExactWeights && AnyFormat::kLevels != Levels::E2M1;
      }
    }

    __forceinline__ Block block_at(int row, int k) const {
      return AnyFormat::kSize == kChunk ? first_[row] : Block(rows_[row] + bytes_of(k));
    }

    PerRow<const uint8*> rows_;
    PerRow<Block> first_;
    // A quad's lanes have the same rows, so each makes the terms of every fourth group.
    Array<PerRow<uint32>, 4> terms_;
  };

 private:
  static __forceinline__ int lead_of(const char* address) {
    return kIsAligned ? 0 : reinterpret_cast<uint64>(address) % 16;
  }
};

// A pair's two weights lie alike among 16 bytes.
using Weights = Array<Lines, kMatrices>;

// The operands are swapped, so the sums are a fragment of the transposed result.
using Sums = Fragment<float, (Tiling::kRows < 8 ? 8 : Tiling::kRows)>;

// Padded, so that a fragment's stores fall into different banks.
using SharedSums = float[Tiling::kRows][kLines + 4];

__forceinline__ void store_sums(const Sums& sums, int first_line, SharedSums& shared) {
#pragma unroll
  for (int i = 0; i < Sums::kSize; ++i) {
    const int row = column_of_pair(0) + Sums::column(i);
    if (Tiling::kRows >= 8 || row < Tiling::kRows)
      shared[row][first_line + row_of_pair(Sums::row(i))] = sums[i];
  }
}
