#pragma once

// The weights of a quantized block, two neighbours at a time.
//
// Two codes are masked where they lie in the halves of a word. They are then subnormal numbers in
// half precision, and a factor makes up for their exponent.

#include "common/block_layout.cuh"
#include "common/ptx.cuh"

template <class Format>
class BlockReader {
 public:
  // The address is even, unless the block's size is odd.
  explicit __forceinline__ BlockReader(const uint8* block) : block_(block) {
    if constexpr (Format::kScale == BlockScale::Exponent) {
      const uint32 exponent = block[Format::kScaleOffset];
      scale_ = __uint_as_float(exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23);
    } else {
      scale_ = widen(Float16{halfword(Format::kScaleOffset)});
    }
    if constexpr (kHasMinima) {
      minimum_ = widen(Float16{halfword(Format::kScaleOffset + 2)});
      const uint32 low_bits = word(Format::kGroupOffset + 8);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32 own = word(Format::kGroupOffset + 4 * i);
        early_groups_[i] = own & 0x3f3f3f3f;
        late_groups_[i] = (low_bits >> 4 * i & 0x0f0f0f0f) | (own >> 2 & 0x30303030);
      }
    }
  }

  // Weights `first + within` and the next, exactly. `first` is a multiple of 8, and is best a
  // constant. `within` is 0, 2, 4 or 6.
  __forceinline__ float2 pair(int first, int within) const {
    const auto [scale, offset] = terms_of(first / Format::kGroup);
    const auto [codes, shift] = codes_of(first, within);
    if constexpr (Format::kLevels == Levels::E2M1) {
      const float2 values = ptx::cvt_f32_f16x2((codes << (9 - shift) & 0x0e000e00) |
                                               (codes << (12 - shift) & 0x80008000));
      return {values.x * 0x1p15f * scale, values.y * 0x1p15f * scale};
    }
    const float2 values = ptx::cvt_f32_f16x2(codes);
    const float factor = scale * power_of_two(24 - shift);
    return {fmaf(values.x, factor, offset), fmaf(values.y, factor, offset)};
  }

  // A group's scale, and the weight of its middle level, rounded to the two halves of a word.
  template <class T>
  __forceinline__ uint32 rounded_terms(int group) const {
    const auto [scale, offset] = terms_of(group, kRest<T>);
    return narrow_pair<T>(scale, kHasMinima ? fmaf(kMiddle / kRest<T>, scale, offset) : 0);
  }

  // Two weights from those, both at once: half the instructions of `pair`, and one more rounding.
  template <class T>
  __forceinline__ uint32 rounded_pair(int first, int within, uint32 terms) const {
    const auto [codes, shift] = codes_of(first, within);
    // In float16 a code is added to 1024.
    const uint32 levels =
        kSame<T, BFloat16>
            ? fma_pair<T>(codes, twice<T>(power_of_two(127 - shift)), twice<T>(-kMiddle / kRest<T>))
            : fma_pair<T>(codes | twice<T>(1024), twice<T>(power_of_two(-shift)),
                          twice<T>(-kMiddle - power_of_two(10 - shift)));
    const auto [scales, offsets] = ptx::each_half_twice(terms);
    return fma_pair<T>(levels, scales, kHasMinima ? offsets : 0);
  }

 private:
  static constexpr int kZero = Format::kLevels == Levels::Signed ? 128 : Format::kZero;
  static constexpr bool kHasMinima = Format::kGroupScales == GroupScales::SixBitsWithMinima;
  // Levels about the middle leave little of an offset to round.
  static constexpr float kMiddle = kHasMinima ? 8 : kZero;
  // No bfloat16 makes up for all of a subnormal's exponent, so the scale takes this much.
  template <class T>
  static constexpr float kRest = kSame<T, BFloat16> ? 64 : 1;

  // Two codes, one in each half, `shift` bits up, and within its lower byte.
  struct Codes {
    uint32 bits;
    int shift;
  };

  static __forceinline__ float power_of_two(int exponent) {
    return __uint_as_float((127 + exponent) << 23);
  }

  // `narrow_pair` of a normal number that T holds exactly, in a way that the compiler folds.
  template <class T>
  static __forceinline__ uint32 twice(float constant) {
    const uint32 bits = __float_as_uint(constant);
    const uint32 half = (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) >> 13) - (112 << 10);
    return (kSame<T, BFloat16> ? bits >> 16 : half) * 0x10001;
  }

  __forceinline__ Codes codes_of(int first, int within) const {
    using Low = typename Format::Low;
    using High = typename Format::High;
    uint32 low = bytes_of<Low>(first, within);
    const int shift = Low::shift_of(first);
    if constexpr (Format::kLevels == Levels::Signed) low ^= 0x00800080;
    if constexpr (High::kBits == 0) {
      return {low & Low::kMask * 0x10001 << shift, shift};
    } else {
      // Where a run is one weight, `bytes_of` has shifted.
      const int from = High::kRun == 1 ? 0 : High::shift_of(first), to = Low::kBits;
      const uint32 high = bytes_of<High>(first, within);
      return {(low >> shift & Low::kMask * 0x10001) |
                  ((from > to ? high >> (from - to) : high << (to - from)) & High::kMask * 0x10001
                                                                                 << to),
              0};
    }
  }

  __forceinline__ uint16 halfword(int offset) const {
    return *reinterpret_cast<const uint16*>(block_ + offset);
  }
  __forceinline__ uint32 word(int offset) const {
    return __byte_perm(halfword(offset), halfword(offset + 2), 0x5410);
  }

  // The bytes that hold a field of the two weights, one in each half.
  template <class Field>
  __forceinline__ uint32 bytes_of(int first, int within) const {
    const int offset = Field::byte_of(first);
    if constexpr (Field::kRun == 1) {
      return (block_[offset] >> within & 3) * 0x8001;
    } else if constexpr (Format::kBytes % 2 != 0) {
      return __byte_perm(block_[offset + within], block_[offset + within + 1], 0x5410);
    } else {
      return __byte_perm(halfword(offset + within), 0, 0x4140);
    }
  }

  // A weight is its code times the first over `factor`, a power of two, plus the second.
  __forceinline__ float2 terms_of(uint32 group, float factor = 1) const {
    if constexpr (kHasMinima) {
      const auto six_bits = [&](int i) {
        const uint32 four = group < 4 ? early_groups_[i] : late_groups_[i];
        return ptx::cvt_f32_f16x2(__byte_perm(four, 0, 0x4440 + group % 4)).x;
      };
      return {scale_ * (0x1p24f * factor) * six_bits(0), minimum_ * -0x1p24f * six_bits(1)};
    }
    float scale = scale_ * factor;
    if constexpr (Format::kGroupScales == GroupScales::Int8)
      scale *= int8(block_[Format::kGroupOffset + group]);
    return {scale, scale * (-kZero / factor)};
  }

  const uint8* block_;
  float scale_, minimum_;
  // Four groups' scales, and their minima.
  Array<uint32, 2> early_groups_, late_groups_;
};
