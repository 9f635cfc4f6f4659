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
constexpr int kSingles = HWY_MAX_LANES_D(Singles);
/// Two chains of multiply-adds: one alone waits longer for itself than for memory.
constexpr int kChains = 2;
constexpr int kRows = kChains * kSingles;
constexpr int kLineBytes = 64;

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

/// Adds the terms of a cache line's worth of each row.
template <class Stored>
HWY_INLINE Sums add_line(const std::byte* const* rows, int64_t offset, const float* b, Sums sums) {
  constexpr int kPerWord = 4 / sizeof(Stored);
  const Singles tag;
#if HWY_TARGET == HWY_SCALAR
  for (int i = 0; i < kLineBytes / 4; ++i) {
    float word;
    std::memcpy(&word, rows[0] + offset + 4 * i, sizeof(word));
    sums = add_word<Stored>(hn::Set(tag, word), b + i * kPerWord, sums);
  }
#else
  const hn::Repartition<uint64_t, Singles> pairs;
  TENFUSE_UNROLL
  for (int64_t first = offset; first < offset + kLineBytes; first += 16, b += 4 * kPerWord) {
    const auto load = [&](int row) HWY_ATTR {
      const auto four = [&](int index) HWY_ATTR {
        return hn::LoadU(hn::Full128<uint8_t>(), reinterpret_cast<const uint8_t*>(rows[index] + first));
      };
#if HWY_MAX_BYTES == 16
      return hn::BitCast(tag, four(row));
#else
      return hn::BitCast(tag, hn::Combine(hn::Repartition<uint8_t, Singles>(), four(row + 4), four(row)));
#endif
    };
    const Sums r0 = load(0), r1 = load(1), r2 = load(2), r3 = load(3);
    const auto add_pair = [&](Sums upper, Sums lower, const float* terms) HWY_ATTR {
      const auto x = hn::BitCast(pairs, upper), y = hn::BitCast(pairs, lower);
      sums = add_word<Stored>(hn::BitCast(tag, hn::InterleaveLower(pairs, x, y)), terms, sums);
      sums = add_word<Stored>(hn::BitCast(tag, hn::InterleaveUpper(pairs, x, y)), terms + kPerWord,
                              sums);
    };
    add_pair(hn::InterleaveLower(tag, r0, r1), hn::InterleaveLower(tag, r2, r3), b);
    add_pair(hn::InterleaveUpper(tag, r0, r1), hn::InterleaveUpper(tag, r2, r3), b + 2 * kPerWord);
  }
#endif
  return sums;
}

/// Adds one term of each row.
template <class Stored>
HWY_INLINE Sums add_element(const std::byte* const* rows, int64_t index, float b, Sums sums) {
  alignas(32) float column[kSingles];
  for (int row = 0; row < kSingles; ++row)
    column[row] = hwy::ConvertScalarTo<float>(reinterpret_cast<const Stored*>(rows[row])[index]);
  return hn::MulAdd(hn::Load(Singles(), column), hn::Set(Singles(), b), sums);
}

template <class Stored>
HWY_FLATTEN HWY_NOINLINE void multiply_rows(const Tile& tile, int64_t count) {
  constexpr int64_t kLine = kLineBytes / sizeof(Stored);
  const Singles tag;
  const auto* b = reinterpret_cast<const float*>(tile.b);
  const std::byte* rows[kRows];
  alignas(32) float totals[kRows];
  for (int64_t row = 0; row < kRows; ++row) {
    const int64_t own = std::min(row, count - 1);
    rows[row] = tile.a + own * tile.a_step;
    // Adding -0 changes no bit.
    totals[row] = tile.partial != nullptr ? reinterpret_cast<const float*>(tile.partial)[own] : -0.f;
  }
  for (int64_t first = 0; first < tile.depth; first += kOrderedDepth) {
    const int64_t end = std::min(first + kOrderedDepth, tile.depth);
    Sums upper = hn::Zero(tag), lower = hn::Zero(tag);
    int64_t i = first;
    for (; i + kLine <= end; i += kLine) {
      const int64_t offset = i * int64_t{sizeof(Stored)};
      // The next tile's rows are fetched one after another, which memory serves fastest.
      const int64_t fetched = offset * kRows, row_bytes = tile.depth * int64_t{sizeof(Stored)};
      const std::byte* ahead = tile.ahead + fetched / row_bytes * tile.ahead_step + fetched % row_bytes;
      TENFUSE_UNROLL
      for (int64_t line = 0; line < kRows; ++line) __builtin_prefetch(ahead + line * kLineBytes, 0, 2);
      upper = add_line<Stored>(rows, offset, b + i, upper);
      lower = add_line<Stored>(rows + kSingles, offset, b + i, lower);
    }
    for (; i < end; ++i) {
      upper = add_element<Stored>(rows, i, b[i], upper);
      lower = add_element<Stored>(rows + kSingles, i, b[i], lower);
    }
    hn::Store(hn::Add(upper, hn::Load(tag, totals)), tag, totals);
    hn::Store(hn::Add(lower, hn::Load(tag, totals + kSingles)), tag, totals + kSingles);
  }
  for (int64_t row = 0; row < count; ++row)
    *reinterpret_cast<float*>(tile.result + row * tile.result_step) = totals[row];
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
                                          .speed = kSingles / 2.0,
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
