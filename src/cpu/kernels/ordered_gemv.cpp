// A GEMV for batch invariance. Each row of A has a lane, and its terms are added one by one in the
// order of k, as an outer-product kernel adds them. So A is transposed in registers as it is read.

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/kernels/micro_kernel.hpp"
#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/ordered_gemv.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/pack-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

using Singles = hn::CappedTag<float, 8>;
using Sums = hn::Vec<Singles>;
constexpr int kRows = HWY_MAX_LANES_D(Singles);
constexpr int64_t kLineBytes = 64;

/// Adds the terms of one word of each row: an element, or two of half precision.
template <class Stored>
HWY_INLINE Sums add_word(Sums words, const float* b, Sums sums) {
  const Singles tag;
  if constexpr (sizeof(Stored) == 4) {
    return hn::MulAdd(words, hn::Set(tag, b[0]), sums);
  } else {
    const hn::RebindToUnsigned<Singles> bits;
    const auto widened = [&](hn::Vec<decltype(bits)> high) HWY_ATTR {
      if constexpr (std::is_same_v<Stored, hwy::bfloat16_t>) {
        return hn::BitCast(tag, high);
      } else {
        const auto halves = hn::DemoteTo(hn::Rebind<uint16_t, Singles>(), hn::ShiftRight<16>(high));
        return hn::PromoteTo(tag, hn::BitCast(hn::Rebind<Stored, Singles>(), halves));
      }
    };
    const auto both = hn::BitCast(bits, words);
    sums = hn::MulAdd(widened(hn::ShiftLeft<16>(both)), hn::Set(tag, b[0]), sums);
    return hn::MulAdd(widened(hn::And(both, hn::Set(bits, 0xFFFF0000))), hn::Set(tag, b[1]), sums);
  }
}

/// Adds the terms of four words of each row, from `offset` bytes on.
template <class Stored>
HWY_INLINE Sums add_words(const std::byte* const* rows, int64_t offset, const float* b, Sums sums) {
  constexpr int kPerWord = 4 / sizeof(Stored);
  const Singles tag;
  b += offset / int64_t{sizeof(Stored)};
#if HWY_TARGET == HWY_SCALAR
  for (int64_t i = 0; i < 4; ++i) {
    float word;
    std::memcpy(&word, rows[0] + offset + 4 * i, sizeof(word));
    sums = add_word<Stored>(hn::Set(tag, word), b + i * kPerWord, sums);
  }
#else
  const auto four = [&](int row) HWY_ATTR {
    return hn::LoadU(hn::Full128<uint8_t>(), reinterpret_cast<const uint8_t*>(rows[row] + offset));
  };
  const auto load = [&](int row) HWY_ATTR {
#if HWY_MAX_BYTES == 16
    return hn::BitCast(tag, four(row));
#else
    const hn::Repartition<uint8_t, Singles> bytes;
    return hn::BitCast(tag, hn::Combine(bytes, four(row + 4), four(row)));
#endif
  };
  const auto add_pair = [&](Sums upper, Sums lower, const float* terms) HWY_ATTR {
    const hn::Repartition<uint64_t, Singles> pairs;
    const auto x = hn::BitCast(pairs, upper), y = hn::BitCast(pairs, lower);
    sums = add_word<Stored>(hn::BitCast(tag, hn::InterleaveLower(pairs, x, y)), terms, sums);
    sums = add_word<Stored>(hn::BitCast(tag, hn::InterleaveUpper(pairs, x, y)), terms + kPerWord,
                            sums);
  };
  const Sums r0 = load(0), r1 = load(1), r2 = load(2), r3 = load(3);
  add_pair(hn::InterleaveLower(tag, r0, r1), hn::InterleaveLower(tag, r2, r3), b);
  add_pair(hn::InterleaveUpper(tag, r0, r1), hn::InterleaveUpper(tag, r2, r3), b + 2 * kPerWord);
#endif
  return sums;
}

template <class Stored>
HWY_INLINE Sums add_line(const std::byte* const* rows, int64_t offset, const float* b, Sums sums) {
  TENFUSE_UNROLL
  for (int64_t i = 0; i < kLineBytes; i += 16) sums = add_words<Stored>(rows, offset + i, b, sums);
  return sums;
}

/// Adds one term of each row.
template <class Stored>
HWY_INLINE Sums add_element(const std::byte* const* rows, int64_t index, float b, Sums sums) {
  alignas(32) float column[kRows];
  for (int row = 0; row < kRows; ++row)
    column[row] = hwy::ConvertScalarTo<float>(reinterpret_cast<const Stored*>(rows[row])[index]);
  return hn::MulAdd(hn::Load(Singles(), column), hn::Set(Singles(), b), sums);
}

/// Walks along the next tile's rows, one after another, which memory serves fastest.
class Prefetcher {
 public:
  Prefetcher(const Tile& tile, int64_t row_bytes)
      : row_(tile.ahead), step_(tile.ahead_step), row_bytes_(row_bytes) {}

  HWY_INLINE void fetch(int lines) {
    for (int64_t line = 0; line < lines; ++line)
      __builtin_prefetch(row_ + offset_ + line * kLineBytes, 0, 2);
    if ((offset_ += lines * kLineBytes) < row_bytes_) return;
    row_ += step_;
    offset_ = 0;
  }

 private:
  const std::byte* row_;
  int64_t step_;
  int64_t row_bytes_;
  int64_t offset_ = 0;
};

template <class Stored>
HWY_FLATTEN HWY_NOINLINE void multiply_rows(const Tile& tile, int64_t count) {
  constexpr int64_t kSize = sizeof(Stored), kPeriod = kOrderedDepth * kSize;
  const Singles tag;
  const auto* b = reinterpret_cast<const float*>(tile.b);
  const std::byte* rows[kRows];
  alignas(32) float lanes[kRows];
  for (int64_t row = 0; row < kRows; ++row) {
    const int64_t own = std::min(row, count - 1);
    rows[row] = tile.a + own * tile.a_step;
    // Adding -0 changes no bit.
    lanes[row] = tile.partial != nullptr ? reinterpret_cast<const float*>(tile.partial)[own] : -0.f;
  }
  Sums totals = hn::Load(tag, lanes);
  Prefetcher prefetcher(tile, tile.depth * kSize);
  const int64_t end = tile.depth * kSize;
  int64_t first = 0;
  // Two periods at once, as one chain of multiply-adds waits longer for itself than for memory.
  for (; first + 2 * kPeriod <= end; first += 2 * kPeriod) {
    Sums early = hn::Zero(tag), late = hn::Zero(tag);
    for (int64_t offset = first; offset < first + kPeriod; offset += kLineBytes) {
      prefetcher.fetch(kRows);
      early = add_line<Stored>(rows, offset, b, early);
      prefetcher.fetch(kRows);
      late = add_line<Stored>(rows, offset + kPeriod, b, late);
    }
    totals = hn::Add(late, hn::Add(early, totals));
  }
  for (; first < end; first += kPeriod) {
    const int64_t last = std::min(first + kPeriod, end);
    Sums sums = hn::Zero(tag);
    int64_t offset = first;
    for (; offset + 16 <= last; offset += 16) {
      prefetcher.fetch(kRows / 4);
      sums = add_words<Stored>(rows, offset, b, sums);
    }
    for (; offset < last; offset += kSize)
      sums = add_element<Stored>(rows, offset / kSize, b[offset / kSize], sums);
    totals = hn::Add(sums, totals);
  }
  hn::Store(totals, tag, lanes);
  for (int64_t row = 0; row < count; ++row)
    *reinterpret_cast<float*>(tile.result + row * tile.result_step) = lanes[row];
}

template <class Stored, size_t... kIndex>
constexpr std::array<TileKernel, kRows> tiles_of(std::index_sequence<kIndex...>) {
  return {[](const Tile& tile) { multiply_rows<Stored>(tile, kIndex + 1); }...};
}

template <class Stored, DType kDType>
const MicroKernel& family() {
  static constexpr auto kTiles = tiles_of<Stored>(std::make_index_sequence<kRows>());
  static constexpr MicroKernel kKernel = {.instruction = "dot products in the order of k",
                                          .a_dtype = kDType,
                                          .b_dtype = DType::Float32,
                                          .rows = kRows,
                                          .vectors = 1,
                                          .lanes = 1,
                                          .runs_along_k = true,
                                          .speed = kRows / 2.0,
                                          .tiles = kTiles.data()};
  return kKernel;
}

const MicroKernel& find_ordered_kernel(DType dtype) {
  if (dtype == DType::Float16) return family<hwy::float16_t, DType::Float16>();
  if (dtype == DType::BFloat16) return family<hwy::bfloat16_t, DType::BFloat16>();
  return family<float, DType::Float32>();
}

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

const MicroKernel& ordered_gemv_micro_kernel(DType dtype) {
  return TENFUSE_DISPATCH(find_ordered_kernel)(dtype);
}

}  // namespace tenfuse::cpu
#endif
