#pragma once

// Comes before any of Highway's headers. A kernel file names itself in HWY_TARGET_INCLUDE, and
// hwy/foreach_target.h then compiles it for each of these targets, in a namespace of its own.

#include "cpu/hardware.hpp"

#define HWY_HEADER_ONLY
#define HWY_DISABLE_PCLMUL_AES
#define HWY_COMPILE_ALL_ATTAINABLE
#define HWY_BROKEN_EMU128 1
#define HWY_BASELINE_TARGETS HWY_SCALAR
#define HWY_DISABLED_TARGETS (~(HWY_SCALAR | HWY_AVX2 | HWY_AVX3 | HWY_NEON_WITHOUT_AES))

/// The version of a function or a table that this machine uses.
#if defined(__x86_64__)
#define TENFUSE_DISPATCH(name)                    \
  (hardware().isa == Isa::Scalar ? N_SCALAR::name \
   : hardware().isa == Isa::Avx2 ? N_AVX2::name   \
                                 : N_AVX3::name)
#elif defined(__aarch64__)
#define TENFUSE_DISPATCH(name) \
  (hardware().isa == Isa::Scalar ? N_SCALAR::name : N_NEON_WITHOUT_AES::name)
#else
#define TENFUSE_DISPATCH(name) (N_SCALAR::name)
#endif

/// The loop that follows runs a fixed, small number of times, and its arrays belong in registers.
#define TENFUSE_UNROLL _Pragma("GCC unroll 32")
