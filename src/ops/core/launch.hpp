#pragma once

// From tensors to the seam's descriptors. Nothing here validates shapes or records a gradient.

#include <optional>
#include <vector>

#include "expr/compile.hpp"
#include "ops/core/check.hpp"
#include "tenfuse/descriptors.hpp"

namespace tenfuse {

/// An int64 operand with no memory, whose value is each element's index in row-major order.
Tensor positions(const Shape& shape, Device device);

OperandType type_of(const Operand& operand);

/// `formula` for these operands. With an `accumulator`, that is operand 0, whatever stands there.
const Program& program_for(const Formula& formula, Operands operands,
                           std::optional<DType> accumulator = {});

/// New tensors for the program's outputs. Reductions treat the last axis of `shape` as the columns,
/// and the others as the rows; they are shaped [columns] and [rows..., 1].
std::vector<Tensor> allocate_outputs(const Program& program, const Shape& shape, Device device);

void launch_map(const char* op, const Program& program, const Shape& shape, Operands operands,
                std::span<const Tensor> outputs);

/// A GemmDesc and the lists that it points to. `program` must outlive it.
class GemmArguments {
 public:
  /// `a` and `b` have at least two axes, and `shape` is that of `a @ b`. It is not empty.
  GemmArguments(const char* op, const Program& program, const Tensor& a, const Tensor& b,
                const Shape& shape, Operands operands, std::span<const Tensor> outputs);
  GemmDesc desc(const GemmPreference& preference) const;

 private:
  const Program& program_;
  /// The outputs, the inputs, `a` and `b`.
  std::vector<View> views_;
  std::vector<Scalar> scalars_;
};

void launch_gemm(const char* op, const Program& program, const Tensor& a, const Tensor& b,
                 const Shape& shape, Operands operands, std::span<const Tensor> outputs);

/// `x` as [outer, extent, inner], where the extent is its axes [first, last). It holds a copy if
/// no strides give that view, which never happens to a contiguous tensor.
class AxisView {
 public:
  AxisView(const Tensor& x, int64_t first, int64_t last);
  AxisView(const Tensor& x, int64_t axis) : AxisView(x, axis, axis + 1) {}

  operator View() const;

 private:
  Tensor tensor_;
};

}  // namespace tenfuse
