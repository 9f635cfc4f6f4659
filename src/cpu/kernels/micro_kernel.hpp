#pragma once

#include <cstddef>
#include <cstdint>

#include "tenfuse/dtype.hpp"

namespace tenfuse::cpu {

/// One call of a micro-kernel: `result = partial + a @ b` for a tile that fits in registers.
///
/// The operands are made of words. A word is one element, or 2 bfloat16 or 4 bytes that are
/// neighbours along k. Steps are in bytes, from row to row; rows are dense.
struct Tile {
  /// [rows, depth]
  const std::byte* a;
  int64_t a_step;
  /// Unless null, the last `granule` words of A's rows lie here instead. Only AMX looks.
  const std::byte* a_end;
  int64_t a_end_step;
  /// Whether A's rows end after the first bfloat16 of their last word. Only for a kernel that
  /// `reads_half_words`.
  bool ends_in_half_word;
  /// [depth, columns], in whole vectors.
  const std::byte* b;
  int64_t b_step;
  int64_t depth;
  /// A dense tile of the family's full width, or null for zeros. It may be `result`.
  const std::byte* partial;
  std::byte* result;
  int64_t result_step;
  /// `fetched_rows` rows to fetch into the cache meanwhile, and the bytes to go along them for each
  /// `kWordsPerFetch` of depth.
  const std::byte* ahead;
  int64_t ahead_step;
  int64_t ahead_advance;
  /// Rows to fetch beyond `fetched_rows`, up to the kernel's `most_extra_rows`.
  int64_t extra_rows;
};

inline constexpr int64_t kWordsPerFetch = 16;

using TileKernel = void (*)(const Tile& tile);

/// A family of tile kernels for one dtype: one for each size up to `rows` by `vectors`.
struct MicroKernel {
  const char* instruction;
  /// The dtypes that it reads; anything else is converted while it is packed.
  DType a_dtype;
  DType b_dtype;
  /// Elements in a word.
  int64_t group = 1;
  int64_t rows;
  int64_t vectors;
  int64_t lanes;
  /// Whether its vectors lie along k. It then reads B as [columns, depth].
  bool runs_along_k = false;
  /// It reads and writes rows, and reads words of depth, in multiples of this. Only tile registers
  /// have more than 1, and their words then fill a cache line.
  int64_t granule = 1;
  bool reads_half_words = false;
  /// The rows that one call fetches ahead, and how many more it can.
  int64_t fetched_rows = rows;
  int64_t most_extra_rows = 0;
  /// About how many multiply-adds it does in a cycle.
  double speed;
  /// By height, and then by width.
  const TileKernel* tiles;
  /// Does the arithmetic of a whole tile of depth `rounds * granule`, and touches no memory.
  void (*spin)(int64_t rounds) = nullptr;
  /// To be called before and after a thread uses the kernels, unless null.
  void (*enter)() = nullptr;
  void (*leave)() = nullptr;

  int64_t columns() const { return vectors * lanes; }
  int64_t word_bytes() const { return itemsize(b_dtype) * group; }
  TileKernel tile_kernel(int64_t height, int64_t width) const {
    return tiles[(height - 1) / granule * vectors + (width - 1) / lanes];
  }
};

/// The best outer-product kernels that keep to vector registers.
const MicroKernel& vector_micro_kernel(DType dtype);
/// Kernels of one long row, which widen B in registers, for a vector times a matrix.
const MicroKernel& row_micro_kernel(DType dtype);
/// Kernels of one column that run along k, for a GEMV.
const MicroKernel& gemv_micro_kernel(DType dtype);
/// The same for several columns, which pass over A only once. Null but for float32 and bfloat16.
const MicroKernel* wide_gemv_micro_kernel(DType dtype);
/// A GEMV of a floating dtype whose sums have the bits of the float32 `vector_micro_kernel`'s, if
/// that takes `kOrderedDepth` elements of k at a time.
const MicroKernel& ordered_gemv_micro_kernel(DType dtype);
inline constexpr int64_t kOrderedDepth = 512;
/// Null unless AMX is in use and has the dtype.
const MicroKernel* amx_micro_kernel(DType dtype);

}  // namespace tenfuse::cpu
