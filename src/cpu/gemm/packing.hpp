#pragma once

// Operands in the form that a micro-kernel reads (see `Tile`), padded with zeros.

#include "cpu/kernels/micro_kernel.hpp"
#include "cpu/matrix.hpp"
#include "cpu/quantized/matrix.hpp"

namespace tenfuse::cpu {

/// The words that hold `depth` elements of k.
int64_t words_of(const MicroKernel& kernel, int64_t depth);

/// The bytes from one packed row of A to the next.
int64_t packed_row_bytes(const MicroKernel& kernel, int64_t depth);
/// `a` is [rows, depth], and `target` has dense rows.
void pack_a(const MicroKernel& kernel, const Matrix& a, Extent extent, const Matrix& target);
/// For an `a` whose blocks lie along its rows.
void pack_a(const MicroKernel& kernel, const BlockMatrix& a, Extent extent, const Matrix& target);

/// The bytes of a panel: `kernel.columns()` columns of B, in dense rows of words.
int64_t panel_bytes(const MicroKernel& kernel, int64_t depth);
/// `b` is [depth, columns], and becomes one panel after another.
void pack_b(const MicroKernel& kernel, const Matrix& b, Extent extent, std::byte* target);
/// A few panels at a time are dequantized into `staging`, which has `staged_b_bytes`.
void pack_b(const MicroKernel& kernel, const BlockMatrix& b, Extent extent, std::byte* target,
            std::byte* staging);
int64_t staged_b_bytes(const MicroKernel& kernel, int64_t depth);

}  // namespace tenfuse::cpu
