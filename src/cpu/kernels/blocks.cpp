// Each loop is written once, over a format's BlockLayout.

#include "cpu/kernels/blocks.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/block_layout.hpp"
#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/blocks.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/pack-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

using Singles = hn::CappedTag<float, 8>;
using Words = hn::RebindToSigned<Singles>;
constexpr int kSingles = HWY_MAX_LANES_D(Singles);
constexpr int kSpanGroups = 16;
/// How far ahead the weights are fetched: a hardware prefetcher stops at the end of each page.
constexpr int64_t kBytesAhead = 2048;

template <class T>
HWY_INLINE T read(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

/// A broadcast from memory costs no shuffle, but the compiler would take it from the registers.
template <class Array>
HWY_INLINE void keep_in_memory(Array& array) {
  asm("" : "+m"(array));
}

template <class Byte, class D>
HWY_INLINE hn::Vec<D> widened(D tag, const uint8_t* bytes) {
  return hn::PromoteTo(tag, hn::LoadU(hn::Rebind<Byte, D>(), reinterpret_cast<const Byte*>(bytes)));
}

template <class D>
HWY_INLINE hn::Vec<D> from_halves(D tag, hn::Vec<hn::Rebind<uint16_t, D>> bits) {
  return hn::PromoteTo(tag, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
}

template <QuantFormat kFormat, class D>
HWY_INLINE hn::Vec<D> block_scale(D tag, const uint8_t* block, int skipped = 0) {
  constexpr BlockLayout kLayout = layout_of(kFormat);
  const uint8_t* bytes = block + kLayout.scale_offset + skipped;
  if constexpr (kLayout.scale == BlockScale::Exponent) {
    const uint32_t bits = *bytes < 2 ? 0x200000u << *bytes : (*bytes - 1u) << 23;
    return hn::Set(tag, std::bit_cast<float>(bits));
  } else {
    return from_halves(tag, hn::Set(hn::Rebind<uint16_t, D>(), read<uint16_t>(bytes)));
  }
}

/// A weight is `scales[group] * code + offsets[group]`, for the groups of one block.
template <QuantFormat kFormat>
HWY_INLINE void group_scales(const uint8_t* block, float* scales, float* offsets) {
  constexpr BlockLayout kLayout = layout_of(kFormat);
  constexpr int kGroups = kLayout.groups();
  const Singles tag;
  const uint8_t* groups = block + kLayout.group_offset;
  const auto scale = block_scale<kFormat>(tag, block);
  if constexpr (kLayout.group_scales == GroupScales::Int8) {
    TENFUSE_UNROLL
    for (int i = 0; i < kGroups; i += kSingles) {
      const auto own = hn::Mul(scale, hn::ConvertTo(tag, widened<int8_t>(Words(), groups + i)));
      hn::Store(own, tag, scales + i);
      hn::Store(hn::Mul(own, hn::Set(tag, -kLayout.zero)), tag, offsets + i);
    }
  } else {
    const auto halves = read<uint32_t>(groups + 8);
    const auto unpack = [&](int part, hn::Vec<Singles> unit, float* target) HWY_ATTR {
      const auto own = read<uint32_t>(groups + 4 * part);
      const uint64_t later = (halves >> 4 * part & 0x0F0F0F0F) | (own >> 2 & 0x30303030);
      const uint64_t all = later << 32 | (own & 0x3F3F3F3F);
      TENFUSE_UNROLL
      for (int i = 0; i < kGroups; i += kSingles) {
        const auto whole = widened<uint8_t>(Words(), reinterpret_cast<const uint8_t*>(&all) + i);
        hn::Store(hn::Mul(unit, hn::ConvertTo(tag, whole)), tag, target + i);
      }
    };
    unpack(0, scale, scales);
    unpack(1, hn::Neg(block_scale<kFormat>(tag, block, 2)), offsets);
  }
}

template <BitField kField>
HWY_INLINE Vector<int32_t> field_as_words(const uint8_t* block, int weight) {
  const Tag<int32_t> tag;
  const auto mask = hn::Set(tag, kField.mask());
  if constexpr (kField.run == 1) {
    return hn::And(
        hn::Shr(hn::Set(tag, read<int32_t>(block + kField.offset)), hn::Iota(tag, weight)), mask);
  } else {
    const auto bytes = widened<uint8_t>(tag, block + kField.byte_of(weight));
    const int shift = kField.shift_of(weight);
    const auto shifted = shift == 0 ? bytes : hn::ShiftRightSame(bytes, shift);
    return shift + kField.bits == 8 ? shifted : hn::And(shifted, mask);
  }
}

/// The codes of a vector of weights; but the levels, unless those are at an offset.
template <QuantFormat kFormat>
HWY_INLINE Vector<int32_t> codes_as_words(const uint8_t* block, int weight) {
  constexpr BlockLayout kLayout = layout_of(kFormat);
  const Tag<int32_t> tag;
  if constexpr (kLayout.levels == Levels::Signed) {
    return widened<int8_t>(tag, block + kLayout.low.byte_of(weight));
  }
  auto codes = field_as_words<kLayout.low>(block, weight);
  if constexpr (kLayout.high.bits > 0) {
    const auto high = field_as_words<kLayout.high>(block, weight);
    codes = hn::Or(codes, hn::ShiftLeft<kLayout.low.bits>(high));
  }
  if constexpr (kLayout.levels == Levels::E2M1) {
    const auto place = hn::ShiftLeft<2>(hn::And(codes, hn::Set(tag, 7)));
    const auto all = hn::Set(tag, static_cast<int32_t>(kE2M1Magnitudes));
    const auto magnitude = hn::And(hn::Shr(all, place), hn::Set(tag, 15));
    return hn::IfThenElse(hn::Gt(codes, hn::Set(tag, 7)), hn::Neg(magnitude), magnitude);
  }
  return codes;
}

/// Calls `visit(weight, values)` for each vector of a block, in order.
template <QuantFormat kFormat, class Visit>
HWY_INLINE void for_each_vector(const uint8_t* block, const Visit& visit) {
  constexpr BlockLayout kLayout = layout_of(kFormat);
  constexpr bool kHasGroups = kLayout.group_scales != GroupScales::None;
  const Tag<float> tag;
  for (int line = 0; line < kLayout.bytes; line += 64)
    __builtin_prefetch(block + kBytesAhead + line);
  alignas(64) float scales[kSpanGroups], offsets[kSpanGroups];
  if constexpr (kHasGroups) {
    group_scales<kFormat>(block, scales, offsets);
    keep_in_memory(scales);
    keep_in_memory(offsets);
  }
  const auto scale = block_scale<kFormat>(tag, block);
  TENFUSE_UNROLL
  for (int weight = 0; weight < kLayout.size; weight += kLanes<float>) {
    const auto codes = hn::ConvertTo(tag, codes_as_words<kFormat>(block, weight));
    if constexpr (kHasGroups) {
      const int group = weight / kLayout.group;
      visit(weight, hn::MulAdd(codes, hn::Set(tag, scales[group]), hn::Set(tag, offsets[group])));
    } else if constexpr (kLayout.zero != 0) {
      visit(weight, hn::MulAdd(codes, scale, hn::Mul(scale, hn::Set(tag, -kLayout.zero))));
    } else {
      visit(weight, hn::Mul(codes, scale));
    }
  }
}

template <QuantFormat kFormat>
HWY_FLATTEN void dequantize(const std::byte* blocks, int64_t count, float* HWY_RESTRICT values) {
  constexpr BlockLayout kLayout = layout_of(kFormat);
  const auto* block = reinterpret_cast<const uint8_t*>(blocks);
  for (; count > 0; --count, block += kLayout.bytes, values += kLayout.size) {
    for_each_vector<kFormat>(block, [&](int weight, Vector<float> own) HWY_ATTR {
      hn::StoreU(own, Tag<float>(), values + weight);
    });
  }
}

template <QuantFormat kFormat, int kRows>
HWY_FLATTEN void multiply(const DotsTile& tile) {
  constexpr BlockLayout kLayout = layout_of(kFormat);
  const Tag<float> tag;
  const float* rows[kRows];
  for (int row = 0; row < kRows; ++row) rows[row] = tile.rows[row].values;
  for (int64_t column = 0; column < tile.count; ++column) {
    const auto* block = reinterpret_cast<const uint8_t*>(tile.weights + column * tile.weight_step);
    auto sums = splat<Pack<float, 2 * kRows>>(0);
    for (int64_t first = 0; first < tile.depth; first += kLayout.size, block += kLayout.bytes) {
      for_each_vector<kFormat>(block, [&](int weight, Vector<float> own) HWY_ATTR {
        TENFUSE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          auto& sum = sums.part[2 * row + weight / kLanes<float> % 2];
          sum = hn::MulAdd(own, hn::LoadU(tag, rows[row] + first + weight), sum);
        }
      });
    }
    TENFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      tile.result.row<float>(row)[column] =
          hn::ReduceSum(tag, hn::Add(sums.part[2 * row], sums.part[2 * row + 1]));
    }
  }
}

#if HWY_TARGET != HWY_SCALAR

// Wider vectors would gain nothing, since memory is the limit for the few rows that matter most.
using Bytes = hn::Repartition<uint8_t, Singles>;
using SignedBytes = hn::RebindToSigned<Bytes>;
constexpr int kBytes = HWY_MAX_LANES_D(Bytes);
/// The level of code 0, which is the lowest, where a table makes the codes.
constexpr int kE2M1Zero = 12;

template <BitField kField>
HWY_INLINE hn::Vec<Bytes> field_as_bytes(const uint8_t* block, int weight, int to_bit) {
  const Bytes tag;
  if constexpr (kField.run == 1) {
    uint8_t bits[8] = {};
    std::memcpy(bits, block + kField.byte_of(weight), kBytes / 8);
    return hn::IfThenElseZero(hn::LoadMaskBits(tag, bits), hn::Set(tag, 1 << to_bit));
  } else {
    const hn::Repartition<uint32_t, Bytes> words;
    const uint8_t* bytes = block + kField.byte_of(weight);
    const int down = kField.shift_of(weight) - to_bit;
    hn::Vec<decltype(words)> moved;
    if constexpr (kField.run < kBytes) {
      alignas(32) static constexpr uint32_t kShifts[] = {
          0, 0, 0, 0, kField.bits, kField.bits, kField.bits, kField.bits};
      moved = hn::Shr(hn::BitCast(words, hn::LoadDup128(tag, bytes)), hn::Load(words, kShifts));
    } else {
      moved = hn::BitCast(words, hn::LoadU(tag, bytes));
      if (down > 0) moved = hn::ShiftRightSame(moved, down);
      if (down < 0) moved = hn::ShiftLeftSame(moved, -down);
    }
    if constexpr (kField.bits == 8) return hn::BitCast(tag, moved);
    return hn::And(hn::BitCast(tag, moved), hn::Set(tag, kField.mask() << to_bit));
  }
}

template <QuantFormat kFormat>
HWY_INLINE hn::Vec<Bytes> codes_as_bytes(const uint8_t* block, int weight) {
  constexpr BlockLayout kLayout = layout_of(kFormat);
  auto codes = field_as_bytes<kLayout.low>(block, weight, 0);
  if constexpr (kLayout.high.bits > 0)
    codes = hn::Or(codes, field_as_bytes<kLayout.high>(block, weight, kLayout.low.bits));
  if constexpr (kLayout.levels == Levels::E2M1) {
    alignas(16) static constexpr auto kTable = [] {
      std::array<uint8_t, 16> table{};
      for (int code = 0; code < 16; ++code)
        table[code] = kE2M1Zero + (code < 8 ? 1 : -1) * (kE2M1Magnitudes >> code % 8 * 4 & 15);
      return table;
    }();
    return hn::TableLookupBytes(hn::LoadDup128(Bytes(), kTable.data()), codes);
  }
  return codes;
}

/// Each four neighbouring products, summed. No activation is -128, so no pair of them saturates.
template <bool kIsSigned>
HWY_INLINE hn::Vec<Singles> sums_of_four(hn::Vec<Bytes> codes, hn::Vec<SignedBytes> x) {
  const auto levels = hn::BitCast(SignedBytes(), codes);
#if HWY_ARCH_X86
  if constexpr (kIsSigned) {
    x = hn::IfNegativeThenNegOrUndefIfZero(levels, x);
    codes = hn::BitCast(Bytes(), hn::Abs(levels));
  }
  const hn::Repartition<int16_t, Bytes> pairs;
  const auto sums = hn::WidenMulPairwiseAdd(Words(), hn::SatWidenMulPairwiseAdd(pairs, codes, x),
                                            hn::Set(pairs, 1));
#else
  const auto sums = hn::SumOfMulQuadAccumulate(Words(), levels, x, hn::Zero(Words()));
#endif
  return hn::ConvertTo(Singles(), sums);
}

/// As `group_scales`, for a span. Its blocks past `count` get zeros.
template <QuantFormat kFormat>
HWY_INLINE void span_scales(const uint8_t* span, int count, float* scales, float* offsets) {
  constexpr BlockLayout kLayout = layout_of(kFormat);
  if constexpr (kLayout.size == kInt8Span) {
    group_scales<kFormat>(span, scales, offsets);
  } else {
    const Singles tag;
    const hn::Rebind<uint16_t, Singles> halves;
    constexpr bool kIsHalf = kLayout.scale == BlockScale::Float16;
    TENFUSE_UNROLL
    for (int first = 0; first < kInt8Span / kLayout.size; first += kSingles) {
      auto bits = hn::Zero(halves);
      TENFUSE_UNROLL
      for (int i = 0; i < kSingles; ++i) {
        if (first + i >= count) break;
        const uint8_t* bytes = span + (first + i) * kLayout.bytes + kLayout.scale_offset;
        bits = hn::InsertLane(bits, i, kIsHalf ? read<uint16_t>(bytes) : uint16_t{*bytes});
      }
      // The two exponents whose scales are subnormal count as 0.
      const auto exponents = hn::PromoteTo(Words(), hn::SaturatedSub(bits, hn::Set(halves, 1)));
      const auto own =
          kIsHalf ? from_halves(tag, bits) : hn::BitCast(tag, hn::ShiftLeft<23>(exponents));
      constexpr int kZero = kLayout.levels == Levels::E2M1 ? kE2M1Zero : kLayout.zero;
      hn::Store(own, tag, scales + first);
      hn::Store(hn::Mul(own, hn::Set(tag, -kZero)), tag, offsets + first);
    }
  }
}

/// The sums of one row of weights. Each has two chains, to hide the latency of a multiply-add.
template <QuantFormat kFormat, int kRows>
class Int8Sums {
 public:
  HWY_INLINE Int8Sums() {
    TENFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) sums_[row][0] = sums_[row][1] = hn::Zero(Singles());
  }

  /// Adds the `size` weights of `span`, which is at `first` in its row.
  HWY_INLINE void add(const Activations* rows, const uint8_t* span, int64_t first, int size) {
    const Singles tag;
    alignas(64) float scales[kSpanGroups], offsets[kSpanGroups], products[kRows][kSpanGroups];
    span_scales<kFormat>(span, size / kLayout.size, scales, offsets);
    TENFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      TENFUSE_UNROLL
      for (int i = 0; i < kInt8Span / kLayout.group; i += kSingles) {
        const int64_t group = first / kLayout.group + i;
        hn::Store(hn::Mul(hn::Load(tag, scales + i), hn::LoadU(tag, rows[row].scales + group)), tag,
                  products[row] + i);
        if constexpr (!kIsSigned) {
          sums_[row][1] = hn::MulAdd(hn::Load(tag, offsets + i),
                                     hn::LoadU(tag, rows[row].sums + group), sums_[row][1]);
        }
      }
    }
    keep_in_memory(products);
    TENFUSE_UNROLL
    for (int weight = 0; weight < kInt8Span; weight += kBytes) {
      if (weight >= size) break;
      const auto codes = codes_as_bytes<kFormat>(span + weight / kLayout.size * kLayout.bytes,
                                                 weight % kLayout.size);
      TENFUSE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const auto x = hn::LoadU(SignedBytes(), rows[row].codes + first + weight);
        const float* product = products[row] + weight / kLayout.group;
        auto scale = hn::Set(tag, product[0]);
        if constexpr (kLayout.group < kBytes)
          scale = hn::ConcatUpperLower(tag, hn::Set(tag, product[1]), scale);
        auto& sum = sums_[row][weight / kBytes % 2];
        sum = hn::MulAdd(sums_of_four<kIsSigned>(codes, x), scale, sum);
      }
    }
  }

  HWY_INLINE void store(const Matrix& result, int64_t column) const {
    TENFUSE_UNROLL
    for (int row = 0; row < kRows; ++row)
      result.row<float>(row)[column] =
          hn::ReduceSum(Singles(), hn::Add(sums_[row][0], sums_[row][1]));
  }

 private:
  static constexpr BlockLayout kLayout = layout_of(kFormat);
  static constexpr bool kIsSigned = kLayout.levels == Levels::Signed;

  hn::Vec<Singles> sums_[kRows][2];
};

template <QuantFormat kFormat, int kRows>
HWY_FLATTEN void multiply_int8(const DotsTile& tile) {
  constexpr BlockLayout kLayout = layout_of(kFormat);
  constexpr int64_t kSpanBytes = kInt8Span / kLayout.size * kLayout.bytes;
  Activations rows[kRows];
  std::copy_n(tile.rows, kRows, rows);
  for (int64_t column = 0; column < tile.count; ++column) {
    const auto* span = reinterpret_cast<const uint8_t*>(tile.weights + column * tile.weight_step);
    Int8Sums<kFormat, kRows> sums;
    int64_t first = 0;
    for (; first + kInt8Span <= tile.depth; first += kInt8Span, span += kSpanBytes) {
      for (int line = 0; line < kSpanBytes; line += 64)
        __builtin_prefetch(span + kBytesAhead + line);
      sums.add(rows, span, first, kInt8Span);
    }
    if (kLayout.size < kInt8Span && first < tile.depth)
      sums.add(rows, span, first, static_cast<int>(tile.depth - first));
    sums.store(tile.result, column);
  }
}

template <int kGroup>
HWY_FLATTEN void round_to_int8(const float* values, int64_t depth, const Activations& row) {
  const Singles tag;
  const hn::Rebind<int8_t, Singles> bytes;
  for (int64_t first = 0; first < depth; first += kInt8Run) {
    auto largest = hn::Zero(tag), spoilt = hn::Zero(tag);
    for (int i = 0; i < kInt8Run; i += kSingles) {
      const auto x = hn::LoadU(tag, values + first + i);
      largest = hn::Max(largest, hn::Abs(x));
      spoilt = hn::MulAdd(x, hn::Zero(tag), spoilt);
    }
    // NaN if any value is not finite.
    const float scale = hn::ReduceMax(tag, largest) / 127 + hn::ReduceSum(tag, spoilt);
    const auto inverse = hn::Set(tag, std::isnormal(scale) ? 1 / scale : 0);
    for (int64_t group = first; group < first + kInt8Run; group += kGroup) {
      auto sum = hn::Zero(Words());
      for (int64_t i = group; i < group + kGroup; i += kSingles) {
        const auto codes = hn::NearestInt(hn::Mul(hn::LoadU(tag, values + i), inverse));
        hn::StoreU(hn::DemoteTo(bytes, codes), bytes, row.codes + i);
        sum = hn::Add(sum, codes);
      }
      row.scales[group / kGroup] = scale;
      row.sums[group / kGroup] = scale * static_cast<float>(hn::ReduceSum(Words(), sum));
    }
  }
  for (int64_t group = depth / kGroup; group * kGroup % kInt8Span != 0; ++group)
    row.scales[group] = row.sums[group] = 0;
}

#endif

template <QuantFormat kFormat>
constexpr BlockKernels kKernels = {
    .dequantize = dequantize<kFormat>,
    .multiply = {multiply<kFormat, 1>, multiply<kFormat, 2>, multiply<kFormat, 3>,
                 multiply<kFormat, 4>},
#if HWY_TARGET != HWY_SCALAR
    .round_to_int8 = round_to_int8<layout_of(kFormat).group>,
    .multiply_int8 = {multiply_int8<kFormat, 1>, multiply_int8<kFormat, 2>,
                      multiply_int8<kFormat, 3>, multiply_int8<kFormat, 4>},
#endif
};

constexpr auto kAllKernels =
    for_each_format([](auto format) { return kKernels<decltype(format)::value>; });

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

const BlockKernels& block_kernels(QuantFormat format) {
  return TENFUSE_DISPATCH(kAllKernels)[static_cast<size_t>(format)];
}

}  // namespace tenfuse::cpu
#endif
