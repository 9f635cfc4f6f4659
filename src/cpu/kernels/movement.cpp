// Copies between layouts. Elements need no alignment: a pair of 16-bit ones may be moved as one
// word.

#include <algorithm>
#include <cstring>

#include "core/arithmetic.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/kernels/targets.hpp"
#include "cpu/scratch.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/movement.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/pack-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

void copy_rows(const Matrix& source, const Matrix& target, int64_t rows, int64_t bytes) {
  const Tag<uint8_t> tag;
  constexpr int64_t kStep = kLanes<uint8_t>;
  const bool is_short = kStep > 1 && bytes >= kStep && bytes <= 1024;
  for (int64_t row = 0; row < rows; ++row) {
    const uint8_t* from = source.row<uint8_t>(row);
    uint8_t* to = target.row<uint8_t>(row);
    if (!is_short) {
      std::memmove(to, from, bytes);
      continue;
    }
    const auto last = hn::LoadU(tag, from + bytes - kStep);
    for (int64_t i = 0; i < bytes - kStep; i += kStep)
      hn::StoreU(hn::LoadU(tag, from + i), tag, to + i);
    hn::StoreU(last, tag, to + bytes - kStep);
  }
}

void copy_lines(const Matrix& source, const Matrix& target, Extent extent) {
  const Tag<uint8_t> tag;
  constexpr int64_t kStep = kLanes<uint8_t>;
  const int64_t bytes = extent.columns * source.column_step, padded = round_up(bytes, kCacheLine);
  for (int64_t row = 0; row < extent.rows; ++row) {
    const uint8_t* from = source.row<uint8_t>(row);
    uint8_t* to = target.row<uint8_t>(row);
    int64_t i = 0;
    for (; i + kStep <= bytes; i += kStep) hn::StoreU(hn::LoadU(tag, from + i), tag, to + i);
    for (; i < padded; i += kStep)
      hn::StoreU(hn::LoadN(tag, from + i, std::max<int64_t>(bytes - i, 0)), tag, to + i);
  }
}

template <class T>
void fill_rows(const Matrix& source, const Matrix& target, Extent extent) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    T value;
    std::memcpy(&value, source.row<std::byte>(row), sizeof(T));
    std::byte* to = target.row<std::byte>(row);
    for (int64_t i = 0; i < extent.columns; ++i) std::memcpy(to + i * sizeof(T), &value, sizeof(T));
  }
}

template <class T>
void copy_elements(Matrix source, Matrix target, Extent extent) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int64_t column = 0; column < extent.columns; ++column) {
      std::memmove(target.at(row, column).data, source.at(row, column).data, sizeof(T));
    }
  }
}

#if HWY_TARGET != HWY_SCALAR
/// Transposes one square of 16 bytes a side for each 16 bytes of the vector. The loads put the
/// squares side by side, so that no shuffle has to cross between them.
template <class D>
HWY_INLINE void transpose_squares(D tag, const std::byte* source, int64_t source_step,
                                  std::byte* target, int64_t target_step) {
  constexpr int kSide = 16 / sizeof(hn::TFromD<D>);
  const hn::Repartition<uint8_t, D> bytes;
  const hn::Full128<uint8_t> square;
  hn::Vec<D> lines[kSide];
  TENFUSE_UNROLL
  for (int i = 0; i < kSide; ++i) {
    const auto* line = reinterpret_cast<const uint8_t*>(source + i * source_step);
    if constexpr (tag.MaxBytes() == 16) {
      lines[i] = hn::BitCast(tag, hn::LoadU(square, line));
    } else {
      const auto upper = hn::LoadU(square, line + kSide * source_step);
      lines[i] = hn::BitCast(tag, hn::Combine(bytes, upper, hn::LoadU(square, line)));
    }
  }
  TENFUSE_UNROLL
  for (int round = 1; round < kSide; round *= 2) {
    hn::Vec<D> mixed[kSide];
    TENFUSE_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(tag, lines[i], lines[i + kSide / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(tag, lines[i], lines[i + kSide / 2]);
    }
    TENFUSE_UNROLL
    for (int i = 0; i < kSide; ++i) lines[i] = mixed[i];
  }
  TENFUSE_UNROLL
  for (int i = 0; i < kSide; ++i) {
    hn::StoreU(hn::BitCast(bytes, lines[i]), bytes,
               reinterpret_cast<uint8_t*>(target + i * target_step));
  }
}

/// The source has dense columns and the target dense rows. False if the block is too small for
/// this vector. A ragged edge is covered by a last step that overlaps the one before.
template <class D>
bool transpose(D tag, Matrix source, Matrix target, Extent extent) {
  constexpr int64_t kSize = sizeof(hn::TFromD<D>);
  constexpr int64_t kRows = 16 / kSize, kColumns = HWY_MAX_LANES_D(D);
  if (extent.rows < kRows || extent.columns < kColumns) return false;
  for (int64_t next = 0; next < extent.columns; next += kColumns) {
    const int64_t column = std::min(next, extent.columns - kColumns);
    const std::byte* from = source.at(0, column).data;
    std::byte* to = target.at(0, column).data;
    for (int64_t step = 0; step < extent.rows; step += kRows) {
      const int64_t row = std::min(step, extent.rows - kRows);
      transpose_squares(tag, from + row * kSize, source.column_step, to + row * target.row_step,
                        target.row_step);
    }
  }
  return true;
}
#endif

#if HWY_TARGET == HWY_AVX3
/// Transposes 16 cache lines of 16 words, so that each is read once and written whole.
HWY_INLINE void transpose_lines(const std::byte* source, int64_t source_step, std::byte* target,
                                int64_t target_step) {
  const Tag<uint32_t> tag;
  const hn::Half<Tag<uint32_t>> half;
  const Tag<uint64_t> pairs;
  Vector<uint32_t> lines[16], mixed[16];
  // The loads exchange the two quarters of the square that lie off its diagonal.
  TENFUSE_UNROLL
  for (int i = 0; i < 8; ++i) {
    const auto* upper = reinterpret_cast<const uint32_t*>(source + i * source_step);
    const auto* lower = reinterpret_cast<const uint32_t*>(source + (i + 8) * source_step);
    lines[i] = hn::Combine(tag, hn::LoadU(half, lower), hn::LoadU(half, upper));
    lines[i + 8] = hn::Combine(tag, hn::LoadU(half, lower + 8), hn::LoadU(half, upper + 8));
  }
  TENFUSE_UNROLL
  for (int i = 0; i < 16; i += 2) {
    mixed[i] = hn::InterleaveLower(tag, lines[i], lines[i + 1]);
    mixed[i + 1] = hn::InterleaveUpper(tag, lines[i], lines[i + 1]);
  }
  TENFUSE_UNROLL
  for (int i = 0; i < 16; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    const auto a = hn::BitCast(pairs, mixed[first]), b = hn::BitCast(pairs, mixed[first + 2]);
    lines[i] = hn::BitCast(tag, hn::InterleaveLower(pairs, a, b));
    lines[i + 1] = hn::BitCast(tag, hn::InterleaveUpper(pairs, a, b));
  }
  static constexpr uint64_t kEven[] = {0, 1, 8, 9, 4, 5, 12, 13};
  static constexpr uint64_t kOdd[] = {2, 3, 10, 11, 6, 7, 14, 15};
  TENFUSE_UNROLL
  for (int i = 0; i < 16; ++i) {
    const int first = i / 8 * 8 + i % 4;
    const auto line = hn::TwoTablesLookupLanes(
        pairs, hn::BitCast(pairs, lines[first]), hn::BitCast(pairs, lines[first + 4]),
        hn::SetTableIndices(pairs, i % 8 < 4 ? kEven : kOdd));
    hn::StoreU(hn::BitCast(tag, line), tag, reinterpret_cast<uint32_t*>(target + i * target_step));
  }
}

/// As `transpose`. The next 16 columns are fetched meanwhile, since each is too short a stream for
/// the hardware's prefetcher.
bool transpose_words(Matrix source, Matrix target, Extent extent) {
  constexpr int64_t kSide = 16;
  if (extent.rows < kSide || extent.columns < kSide) return false;
  for (int64_t next = 0; next < extent.columns; next += kSide) {
    const int64_t column = std::min(next, extent.columns - kSide);
    for (int64_t step = 0; step < extent.rows; step += kSide) {
      const int64_t row = std::min(step, extent.rows - kSide);
      prefetch_block(source.at(row, column + kSide).transposed(), {kSide, 1});
      transpose_lines(source.at(row, column).data, source.column_step, target.at(row, column).data,
                      target.row_step);
    }
  }
  return true;
}
#endif

/// Rows are the way to go along the target.
template <class T>
void copy_oriented(const Matrix& source, const Matrix& target, Extent extent) {
  if (target.has_dense_rows() && source.column_step == 0)
    return fill_rows<T>(source, target, extent);
#if HWY_TARGET == HWY_AVX3
  if (sizeof(T) == 4 && target.has_dense_rows() && source.has_dense_columns() &&
      transpose_words(source, target, extent)) {
    return;
  }
#endif
#if HWY_TARGET != HWY_SCALAR
  // No more than 32 bytes: wider steps come back to more lines than a cache set holds.
  if (target.has_dense_rows() && source.has_dense_columns() &&
      (transpose(hn::CappedTag<T, 32 / sizeof(T)>(), source, target, extent) ||
       transpose(hn::Full128<T>(), source, target, extent))) {
    return;
  }
#endif
  if (extent.columns < 8 && extent.rows > extent.columns) {
    return copy_elements<T>(source.transposed(), target.transposed(), extent.transposed());
  }
  copy_elements<T>(source, target, extent);
}

void copy(const Matrix& source, const Matrix& target, Extent extent) {
  const bool along_columns =
      extent.rows > 1 &&
      (extent.columns == 1 || (target.has_dense_columns() && !target.has_dense_rows()));
  const Matrix from = along_columns ? source.transposed() : source;
  const Matrix to = along_columns ? target.transposed() : target;
  if (along_columns) extent = extent.transposed();

  const int64_t size = itemsize(source.dtype);
  if (from.has_dense_rows() && to.has_dense_rows()) {
    return copy_rows(from, to, extent.rows, extent.columns * size);
  }
  if (size == 8) return copy_oriented<uint64_t>(from, to, extent);
  if (size == 4) return copy_oriented<uint32_t>(from, to, extent);
  if (size == 2) return copy_oriented<uint16_t>(from, to, extent);
  copy_oriented<uint8_t>(from, to, extent);
}

template <class T>
void interleave_as(Matrix source, Matrix target, Extent extent) {
  constexpr int kGroup = sizeof(uint32_t) / sizeof(T);
  for (int64_t row = 0; row < extent.rows; ++row) {
    uint32_t* HWY_RESTRICT words = target.row<uint32_t>(row);
    for (int64_t column = 0; column < extent.columns; ++column) {
      uint32_t word = 0;
      TENFUSE_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        word |= uint32_t{source.row<T>(row * kGroup + i)[column]} << (8 * sizeof(T) * i);
      }
      words[column] = word;
    }
  }
}

void interleave(const Matrix& source, const Matrix& target, Extent extent) {
  if (itemsize(source.dtype) == 2) return interleave_as<uint16_t>(source, target, extent);
  interleave_as<uint8_t>(source, target, extent);
}

constexpr MovementKernels kKernels = {copy, copy_lines, interleave};

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

const MovementKernels& movement_kernels() {
  static const MovementKernels& kernels = TENFUSE_DISPATCH(kKernels);
  return kernels;
}

}  // namespace tenfuse::cpu
#endif
