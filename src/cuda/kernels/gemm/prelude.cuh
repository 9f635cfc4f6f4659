#pragma once

// What the host writes a GEMM kernel's `Problem` and `Program` with. gemm/problem.hpp says what
// each access and layout promises.

#include "common/block_layout.cuh"
#include "common/program.cuh"

enum class Access { Row, Column, Dense, Strided, OverRows, OverColumns, Accumulator };

template <bool kIsKMajor, bool kIsContiguous, int kPieceBytes>
struct OperandLayout {
  static constexpr bool kKMajor = kIsKMajor;
  static constexpr bool kContiguous = kIsContiguous;
  static constexpr int kCopyBytes = kPieceBytes;
};

// The `Format` of a B that is not quantized: a block is a half-precision weight.
struct Dense {
  static constexpr int kSize = 1;
  static constexpr int kBytes = 2;
};

// The program of split-K's first kernel.
template <class Element>
struct StoreAccumulator : Signature<List<Compute<Element>>, 0, List<Written<Compute<Element>>>> {
  static __forceinline__ auto run(const Tuple<Compute<Element>>& inputs, const uint64*) {
    return inputs;
  }
};
