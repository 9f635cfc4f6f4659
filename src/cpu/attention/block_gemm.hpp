#pragma once

// GEMMs of one block on one thread, by the micro-kernels and in the packed forms of `cpu/gemm`.

#include "cpu/arena.hpp"
#include "cpu/kernels/attention.hpp"
#include "cpu/kernels/micro_kernel.hpp"

namespace tenfuse::cpu {

/// Room for an A of `extent` in the form that `pack_a` writes.
Matrix take_a(Arena& arena, const MicroKernel& kernel, Extent extent);
/// Room for a B of `extent` in the form that `pack_b` writes.
std::byte* take_b(Arena& arena, const MicroKernel& kernel, Extent extent);

/// A matrix as panels of a micro-kernel's width. Steps are in bytes.
struct Panels {
  std::byte* data = nullptr;
  int64_t panel_step = 0;
  int64_t row_step = 0;

  /// Dense rows, where they lie.
  static Panels of(const MicroKernel& kernel, const Matrix& matrix) {
    return {matrix.data, kernel.columns() * matrix.column_step, matrix.row_step};
  }
  /// Packs `b` into `room`.
  static Panels packed(const MicroKernel& kernel, const Matrix& b, Extent extent, std::byte* room);
  /// Packs `b` only if the kernel cannot read it where it lies.
  static Panels readable(const MicroKernel& kernel, const Matrix& b, Extent extent,
                         std::byte* room);
};

/// Lets this thread call a micro-kernel.
class KernelScope {
 public:
  explicit KernelScope(const MicroKernel& kernel) : leave_(kernel.leave) {
    if (kernel.enter != nullptr) kernel.enter();
  }
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
  ~KernelScope() {
    if (leave_ != nullptr) leave_();
  }

 private:
  void (*leave_)();
};

/// `result = a @ b`. It writes whole vectors and granules, so `result` needs room past `extent`.
void multiply(const MicroKernel& kernel, const Matrix& a, const Panels& b, int64_t depth,
              const Matrix& result, Extent extent);

/// A float32 sum of GEMMs, in the panels that a micro-kernel adds to.
class Accumulator {
 public:
  Accumulator() = default;
  Accumulator(const MicroKernel& kernel, Extent extent, Arena& arena);

  /// Adds `a @ b` to `extent`, from `first_row` and the first column.
  void add_outer_product(const Matrix& a, const Panels& b, int64_t depth, int64_t first_row,
                         Extent extent) const;
  /// Adds the first `rows` of one of the same extent.
  void add(const Accumulator& other, int64_t rows) const;
  void clear() const;
  /// A factor of 0 clears its row, whatever it held.
  void scale_rows(int64_t first_row, int64_t rows, const float* factors) const;
  /// Converts `extent`, from `first_row` and the first column, into `target`.
  void store(int64_t first_row, Extent extent, const Matrix& target) const;

 private:
  Matrix panel(int64_t column) const;

  const MicroKernel* kernel_ = nullptr;
  int64_t columns_ = 0;
  Panels panels_;
};

}  // namespace tenfuse::cpu
