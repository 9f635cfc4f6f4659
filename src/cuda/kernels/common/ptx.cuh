#pragma once

// The PTX instructions of the GEMM kernels, each wrapped once. Shared memory is addressed by its
// 32-bit offset, from `shared_address`.

#include "common/numeric.cuh"

namespace ptx {

__forceinline__ uint32 shared_address(const void* pointer) {
  return uint32(__cvta_generic_to_shared(pointer));
}

// Keeps the compiler from moving a use of `value` across the volatile statements around this, or
// from seeing through it.
__forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)); }
__forceinline__ void pin(int& value) { asm volatile("" : "+r"(value)); }
__forceinline__ void pin(uint32& value) { asm volatile("" : "+r"(value)); }

// The same address in global memory, which the compiler then cannot take apart.
__forceinline__ const char* opaque(const char* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The two float16s of a word, each by one instruction, whatever the compiler knows of their bits.
__forceinline__ float2 cvt_f32_f16x2(uint32 word) {
  float2 wide;
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(wide.x), "=f"(wide.y)
      : "r"(word));
  return wide;
}

// As operands of an FMA on pairs these take no instruction, where a `__byte_perm` would.
__forceinline__ uint2 each_half_twice(uint32 word) {
  uint2 twice;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b}; }"
      : "=r"(twice.x), "=r"(twice.y)
      : "r"(word));
  return twice;
}

__forceinline__ void fence_acq_rel_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// ---- Sm80: asynchronous copies ----

// Copies the first `bytes` of 16, and writes zeros for the rest. Give it no cache hint: ptxas 13.0
// makes an illegal instruction of some that have one.
__forceinline__ void cp_async_part(uint32 target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes));
}

// Copies 4, 8 or 16 bytes, or writes zeros without reading `source`.
template <int kBytes>
__forceinline__ void cp_async(uint32 target, const void* source, bool copy) {
  const int bytes = copy ? kBytes : 0;
  if constexpr (kBytes == 16) {
    cp_async_part(target, source, bytes);
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(target),
                 "l"(source), "n"(kBytes), "r"(bytes));
  }
}

__forceinline__ void cp_async_commit_group() { asm volatile("cp.async.commit_group;"); }

template <int kStillPending>
__forceinline__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

// ---- Sm80: warp-wide MMA ----

// Four matrices of 8 rows by 16 bytes. Lane i gives the address of row i % 8 of matrix i / 8, and
// gets bytes 4 * (i % 4) onwards of row i / 4 of each, or that of its transpose in 16-bit elements.
template <bool kTranspose>
__forceinline__ Array<uint32, 4> ldmatrix(uint32 row) {
  Array<uint32, 4> words;
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
  }
  return words;
}

__forceinline__ uint32 cvt_rna_tf32(uint32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

#define TENFUSE_MMA(shape_and_types, constraint)                                        \
  asm volatile("mma.sync.aligned." shape_and_types                                      \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
               : constraint(c[0]), constraint(c[1]), constraint(c[2]), constraint(c[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// c[16, 8] += a[16, 32 bytes] * b[8, 32 bytes]ᵀ. `float` stands for TF32.
template <class T>
__forceinline__ void mma(Array<Compute<T>, 4>& c, const Array<uint32, 4>& a, uint32 b0, uint32 b1) {
  if constexpr (kSame<T, Float16>) {
    TENFUSE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (kSame<T, BFloat16>) {
    TENFUSE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (kSame<T, float>) {
    TENFUSE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else if constexpr (kSame<T, Float8E4M3>) {
    TENFUSE_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  } else if constexpr (kSame<T, Float8E5M2>) {
    TENFUSE_MMA("m16n8k32.row.col.f32.e5m2.e5m2.f32", "+f");
  } else if constexpr (kSame<T, int8>) {
    TENFUSE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else {
    static_assert(kSame<T, uint8>);
    TENFUSE_MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
  }
}

#undef TENFUSE_MMA

// The same in float64. Hopper runs the older 8-row shape at half its rate.
__forceinline__ void mma(Array<double, 4>& c, const Array<double, 2>& a, double b) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(b));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(c[2 * half]), "+d"(c[2 * half + 1])
                 : "d"(a[half]), "d"(b));
  }
#endif
}

}  // namespace ptx
