#pragma once

// Hopper's part of common/ptx.cuh, apart so that no other kernel pays for parsing it.

#include "common/ptx.cuh"

struct alignas(64) TensorMap {
  uint64 opaque[16];
};

namespace ptx {

// ---- Warps and clusters ----

// True in one lane of a converged warp, and always the same one.
__forceinline__ bool elect_sync() {
  uint32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
__forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Not `bar.sync`, which all the threads must reach at one and the same instruction.
__forceinline__ void barrier_sync(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__forceinline__ void barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Orders no memory but the barriers that `fence_mbarrier_init` has released.
__forceinline__ void barrier_cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// ---- mbarriers ----

__forceinline__ void mbarrier_init(uint64& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

__forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Returns once the phase of that parity is over. On a new barrier, parity 1 is.
__forceinline__ void mbarrier_wait(uint64& barrier, uint32 parity) {
  asm volatile(
      "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
      " @!over bra again; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

__forceinline__ void mbarrier_arrive(uint64& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// Arrives at the same barrier of block `rank` of the cluster.
__forceinline__ void mbarrier_arrive_remote(uint64& barrier, uint32 rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(&barrier)),
      "r"(rank)
      : "memory");
}

__forceinline__ void mbarrier_arrive_expect_tx(uint64& barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

// ---- TMA ----

// A box's first element, from the contiguous axis outwards.
using Coordinates = int4;

__forceinline__ void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// If `kMulticast`, the box and the signal reach the same places in each block of the cluster whose
// bit is set in `ranks`. What lies outside the tensor arrives as zeros.
template <bool kMulticast = false>
__forceinline__ void tma_load(uint32 target, const TensorMap& map, Coordinates at, uint64& barrier,
                              uint16 ranks = 0) {
  if constexpr (!kMulticast) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)),
        "h"(ranks)
        : "memory");
  }
}

// Loads the tap that is `x` and `y` from the corner of each of some windows. `at` is the first
// channel, then the column, row and image of the first window's corner.
template <bool kMulticast>
__forceinline__ void tma_load_im2col(uint32 target, const TensorMap& map, Coordinates at, uint16 x,
                                     uint16 y, uint64& barrier, uint16 ranks) {
  if constexpr (!kMulticast) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(target),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)),
        "h"(x), "h"(y)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}, %9;" ::"r"(target),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)),
        "h"(x), "h"(y), "h"(ranks)
        : "memory");
  }
}

// Both addresses and `bytes` are multiples of 16.
__forceinline__ void cp_async_bulk(uint32 target, const void* source, int bytes, uint64& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

__forceinline__ void tma_prefetch(const TensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

// What lies outside the tensor is not written.
__forceinline__ void tma_store(const TensorMap& map, Coordinates at, uint32 source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(source)
      : "memory");
}

__forceinline__ void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;"); }

// Waits until this thread's stores have read their shared memory.
template <int kStillPending>
__forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kStillPending) : "memory");
}

// Orders this thread's use of shared memory before TMA's and `wgmma`'s.
__forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The inverse of `ldmatrix<false>`.
__forceinline__ void stmatrix(uint32 row, const Array<uint32, 4>& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// ---- wgmma ----

// A matrix in shared memory, in lines of 128 or 64 bytes with the swizzle of that width. Where the
// lines run along its rows rather than along K, they form strips `kStripBytes` apart.
template <int kLineBytes, int kStripBytes = 16>
__forceinline__ uint64 matrix_descriptor(uint32 address, uint32 offset = 0) {
  constexpr uint64 kBetweenEightLines = 8 * kLineBytes / 16;
  constexpr uint64 kSwizzle = kLineBytes == 128 ? 1 : 2;
  // In a cluster, the upper bits of a shared address hold the block's rank.
  const uint32 low = ((address & 0x3ffff) / 16 | kStripBytes / 16 << 16) + offset / 16;
  return low | kBetweenEightLines << 32 | kSwizzle << 62;
}

__forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillPending>
__forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// An asm statement takes only literal operand lists. These are the accumulators of an instruction
// that is 16, 32, 64, ... columns wide.
// clang-format off
#define TENFUSE_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define TENFUSE_NAMES_32 TENFUSE_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TENFUSE_NAMES_64 TENFUSE_NAMES_32 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TENFUSE_NAMES_96 TENFUSE_NAMES_64 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define TENFUSE_NAMES_128 TENFUSE_NAMES_96 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TENFUSE_NAMES_160 TENFUSE_NAMES_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define TENFUSE_NAMES_192 TENFUSE_NAMES_160 \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define TENFUSE_NAMES_224 TENFUSE_NAMES_192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define TENFUSE_NAMES_256 TENFUSE_NAMES_224 \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define TENFUSE_FOUR(as, i) as(c[i]), as(c[i + 1]), as(c[i + 2]), as(c[i + 3])
#define TENFUSE_SIXTEEN(as, i) \
  TENFUSE_FOUR(as, i), TENFUSE_FOUR(as, i + 4), TENFUSE_FOUR(as, i + 8), TENFUSE_FOUR(as, i + 12)
#define TENFUSE_VALUES_16(as) TENFUSE_FOUR(as, 0), TENFUSE_FOUR(as, 4)
#define TENFUSE_VALUES_32(as) TENFUSE_SIXTEEN(as, 0)
#define TENFUSE_VALUES_64(as) TENFUSE_VALUES_32(as), TENFUSE_SIXTEEN(as, 16)
#define TENFUSE_VALUES_96(as) TENFUSE_VALUES_64(as), TENFUSE_SIXTEEN(as, 32)
#define TENFUSE_VALUES_128(as) TENFUSE_VALUES_96(as), TENFUSE_SIXTEEN(as, 48)
#define TENFUSE_VALUES_160(as) TENFUSE_VALUES_128(as), TENFUSE_SIXTEEN(as, 64)
#define TENFUSE_VALUES_192(as) TENFUSE_VALUES_160(as), TENFUSE_SIXTEEN(as, 80)
#define TENFUSE_VALUES_224(as) TENFUSE_VALUES_192(as), TENFUSE_SIXTEEN(as, 96)
#define TENFUSE_VALUES_256(as) TENFUSE_VALUES_224(as), TENFUSE_SIXTEEN(as, 112)

#define TENFUSE_WGMMA(columns, types, as, add_at, operands, ...)                                  \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #add_at ", 0;"                              \
               " wgmma.mma_async.sync.aligned.m64n" #columns types " {" TENFUSE_NAMES_##columns   \
               "}, " operands "; }"                                                               \
               : TENFUSE_VALUES_##columns(as)                                                     \
               : "r"(int(add)), "l"(b), "n"(int(kTransposeB)), __VA_ARGS__)
#define TENFUSE_WGMMA_SS(columns, types, as, add_at, b_at, a_at, tail)                            \
  TENFUSE_WGMMA(columns, types, as, add_at, "%" #a_at ", %" #b_at ", add" tail,                   \
                "l"(a), "n"(int(kTransposeA)))
#define TENFUSE_WGMMA_RS(columns, types, add_at, b_at, transpose_at, a0, a1, a2, a3)              \
  TENFUSE_WGMMA(columns, types, "+f", add_at,                                                     \
                "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_at ", add, 1, 1, %" #transpose_at, \
                "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))

// Starts c[64, columns] = a[64, 32 bytes] * b[columns, 32 bytes]ᵀ, plus c if `add`. `b` is a matrix
// descriptor, and `a` is one too or, in half precision, registers. `float` stands for TF32, and
// only half precision can be transposed. n0 to n6 number the operands after the accumulators.
#define TENFUSE_DEFINE_WGMMA(columns, n0, n1, n2, n3, n4, n5, n6)                                 \
  template <class T, bool kTransposeA, bool kTransposeB>                                          \
  __forceinline__ void wgmma(Array<Compute<T>, columns / 2>& c, uint64 a, uint64 b, bool add) {   \
    if constexpr (kSame<T, Float16>) {                                                            \
      TENFUSE_WGMMA_SS(columns, "k16.f32.f16.f16", "+f", n0, n1, n3, ", 1, 1, %" #n4 ", %" #n2);  \
    } else if constexpr (kSame<T, BFloat16>) {                                                    \
      TENFUSE_WGMMA_SS(columns, "k16.f32.bf16.bf16", "+f", n0, n1, n3,                            \
                       ", 1, 1, %" #n4 ", %" #n2);                                                \
    } else if constexpr (kSame<T, float>) {                                                       \
      TENFUSE_WGMMA_SS(columns, "k8.f32.tf32.tf32", "+f", n0, n1, n3, ", 1, 1");                  \
    } else if constexpr (kSame<T, Float8E4M3>) {                                                  \
      TENFUSE_WGMMA_SS(columns, "k32.f32.e4m3.e4m3", "+f", n0, n1, n3, ", 1, 1");                 \
    } else if constexpr (kSame<T, Float8E5M2>) {                                                  \
      TENFUSE_WGMMA_SS(columns, "k32.f32.e5m2.e5m2", "+f", n0, n1, n3, ", 1, 1");                 \
    } else if constexpr (kSame<T, int8>) {                                                        \
      TENFUSE_WGMMA_SS(columns, "k32.s32.s8.s8", "+r", n0, n1, n3, "");                           \
    } else {                                                                                      \
      TENFUSE_WGMMA_SS(columns, "k32.s32.u8.u8", "+r", n0, n1, n3, "");                           \
    }                                                                                             \
  }                                                                                               \
  template <class T, bool kTransposeB>                                                            \
  __forceinline__ void wgmma(Array<float, columns / 2>& c, const Array<uint32, 4>& a, uint64 b,   \
                             bool add) {                                                          \
    if constexpr (kSame<T, Float16>) {                                                            \
      TENFUSE_WGMMA_RS(columns, "k16.f32.f16.f16", n0, n1, n2, n3, n4, n5, n6);                   \
    } else {                                                                                      \
      TENFUSE_WGMMA_RS(columns, "k16.f32.bf16.bf16", n0, n1, n2, n3, n4, n5, n6);                 \
    }                                                                                             \
  }

TENFUSE_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
TENFUSE_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
TENFUSE_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
TENFUSE_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
TENFUSE_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
TENFUSE_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
TENFUSE_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
TENFUSE_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
TENFUSE_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace ptx
