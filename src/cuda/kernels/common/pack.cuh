#pragma once

// Neighbouring elements that move between memory and registers in one instruction.

#include "common/numeric.cuh"

template <int kBytes>
using Word = Conditional<
    kBytes == 16, uint4,
    Conditional<kBytes == 8, uint2,
                Conditional<kBytes == 4, uint32, Conditional<kBytes == 2, uint16, uint8>>>>;

template <class T, int kWidth>
struct Pack {
  using Values = Array<Compute<T>, kWidth>;

  Word<sizeof(T) * kWidth> word;

  static __forceinline__ Pack of(const Values& values) {
    if constexpr (kIsHalf<T>) {
      Array<uint32, kWidth / 2> pairs;
#pragma unroll
      for (int i = 0; i < kWidth; i += 2) pairs[i / 2] = narrow_pair<T>(values[i], values[i + 1]);
      return bit_cast<Pack>(pairs);
    } else {
      Array<T, kWidth> elements;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) elements[i] = narrow<T>(values[i]);
      return bit_cast<Pack>(elements);
    }
  }

  __forceinline__ Compute<T> operator[](int i) const {
    if constexpr (kIsHalf<T>) {
      const float2 pair = widen_pair<T>(bit_cast<Array<uint32, kWidth / 2>>(word)[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    } else {
      return widen(bit_cast<Array<T, kWidth>>(word)[i]);
    }
  }
};

template <class T>
struct Pack<T, 1> {
  using Values = Array<Compute<T>, 1>;

  T word;

  static __forceinline__ Pack of(const Values& values) { return {narrow<T>(values[0])}; }
  __forceinline__ auto operator[](int) const { return widen(word); }
};

template <class T, int kWidth = 1>
__forceinline__ Pack<T, kWidth> load_pack(const char* address) {
  __builtin_assume(__isGlobal(address));
  return {*reinterpret_cast<const decltype(Pack<T, kWidth>::word)*>(address)};
}

template <class T>
__forceinline__ void store(char* address, const T& value) {
  __builtin_assume(__isGlobal(address));
  *reinterpret_cast<T*>(address) = value;
}

template <class T, int kWidth>
__forceinline__ void store_pack(char* address, const typename Pack<T, kWidth>::Values& values) {
  store(address, Pack<T, kWidth>::of(values).word);
}
