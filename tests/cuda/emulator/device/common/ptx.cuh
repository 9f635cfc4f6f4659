#pragma once

// Takes the place of the kernels' common/ptx.cuh. The fragments' layouts are those of the PTX
// manual.

#include "common/numeric.cuh"

namespace ptx {

inline uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class T>
T& shared_at(uint32 address) {
  return *reinterpret_cast<T*>(emulator::machine->shared_memory + address);
}

void pin(auto&) {}
inline const char* opaque(const char* address) { return address; }

inline float2 cvt_f32_f16x2(uint32 word) { return widen_pair<Float16>(word); }

inline uint2 each_half_twice(uint32 word) {
  return {(word & 0xffff) * 0x10001, (word >> 16) * 0x10001};
}

inline void fence_acq_rel_gpu() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }

// A copy is over at once, so a missing wait goes unnoticed.
template <int kBytes>
void cp_async(uint32 target, const void* source, bool copy) {
  struct alignas(kBytes) Piece {
    char bytes[kBytes];
  };
  shared_at<Piece>(target) = copy ? *static_cast<const Piece*>(source) : Piece{};
}

inline void cp_async_part(uint32 target, const void* source, int bytes) {
  if ((reinterpret_cast<uint64>(source) | target) % 16 != 0) __builtin_trap();
  for (int i = 0; i < 16; ++i)
    shared_at<char>(target + i) = i < bytes ? static_cast<const char*>(source)[i] : 0;
}

inline void cp_async_commit_group() {}

template <int kStillPending>
void cp_async_wait_group() {}

template <bool kTranspose>
Array<uint32, 4> ldmatrix(uint32 row) {
  struct alignas(16) Row {
    uint16 elements[8];
  };
  const auto rows = emulator::exchange(shared_at<Row>(row));
  const int group = emulator::lane() / 4;
  const int member = emulator::lane() % 4;
  Array<uint16, 8> halves;
  for (int i = 0; i < 8; ++i) {
    const int along = 2 * member + i % 2;
    halves[i] = kTranspose ? rows[i / 2 * 8 + along].elements[group]
                           : rows[i / 2 * 8 + group].elements[along];
  }
  return bit_cast<Array<uint32, 4>>(halves);
}

inline uint32 cvt_rna_tf32(uint32 bits) {
  return (bits & 0x7f800000) == 0x7f800000 ? bits : (bits + 0x1000) & ~0x1fffu;
}

// Lane 4g + m holds, of rows g and g + 8 of `a` and of row g of `b`, the mth `Word` of each slice
// of K; and of rows g and g + 8 of `c`, columns 2m and 2m + 1.
template <class T, class Word, int kSlices>
void multiply_fragments(Array<Compute<T>, 4>& c, const Array<Word, 2 * kSlices>& a,
                        const Array<Word, kSlices>& b) {
  using Elements = Array<T, sizeof(Word) / sizeof(T)>;
  struct Fragments {
    Array<Word, 2 * kSlices> a;
    Array<Word, kSlices> b;
  };
  const auto lanes = emulator::exchange(Fragments{a, b});
  for (int member = 0; member < 4; ++member) {
    const Fragments rows = lanes[emulator::lane() / 4 * 4 + member];
    for (int i = 0; i < 4; ++i) {
      const Fragments column = lanes[(emulator::lane() % 4 * 2 + i % 2) * 4 + member];
      for (int slice = 0; slice < kSlices; ++slice) {
        const auto left = bit_cast<Elements>(rows.a[2 * slice + i / 2]);
        const auto right = bit_cast<Elements>(column.b[slice]);
        for (int k = 0; k < sizeof(Word) / sizeof(T); ++k) c[i] += widen(left[k]) * widen(right[k]);
      }
    }
  }
}

template <class T>
void mma(Array<Compute<T>, 4>& c, const Array<uint32, 4>& a, uint32 b0, uint32 b1) {
  multiply_fragments<T, uint32, 2>(c, a, {b0, b1});
}

inline void mma(Array<double, 4>& c, const Array<double, 2>& a, double b) {
  multiply_fragments<double, double, 1>(c, a, {b});
}

}  // namespace ptx
