#pragma once

// Operands in the form that a micro-kernel reads (see `Tile`), padded with zeros.

#include "cpu/gemm/loader.hpp"
#include "cpu/kernels/micro_kernel.hpp"
#include "cpu/matrix.hpp"

namespace tenfuse::cpu {

/// The words that hold `depth` elements of k.
int64_t words_of(const MicroKernel& kernel, int64_t depth);

/// The bytes from one packed row of A to the next.
int64_t packed_row_bytes(const MicroKernel& kernel, int64_t depth);
/// `a` is [rows, depth], and `target` has dense rows.
void pack_a(const MicroKernel& kernel, const Matrix& a, Extent extent, const Matrix& target);
void pack_a(const MicroKernel& kernel, const LoadedMatrix& a, const Region& region,
            const Matrix& target);

/// A panel is `kernel.columns()` columns of B, in dense rows of words or, for a kernel that runs
/// along k, in dense columns. These are the bytes from one of those to the next, and of them all.
int64_t panel_line_bytes(const MicroKernel& kernel, int64_t depth);
int64_t panel_bytes(const MicroKernel& kernel, int64_t depth);
/// `b` is [depth, columns], and becomes one panel after another.
void pack_b(const MicroKernel& kernel, const Matrix& b, Extent extent, std::byte* target);
/// A few panels at a time are loaded into `staging`, which has `staged_b_bytes`.
void pack_b(const MicroKernel& kernel, const LoadedMatrix& b, const Region& region, bool is_along_k,
            std::byte* target, std::byte* staging);
int64_t staged_b_bytes(const MicroKernel& kernel, int64_t depth);

}  // namespace tenfuse::cpu
