#include "ops/core/apply_gemm.hpp"

#include <algorithm>

#include "backend/dispatch.hpp"
#include "core/layout.hpp"
#include "expr/program_data.hpp"
#include "ops/core/copy.hpp"
#include "ops/core/number_range.hpp"
#include "ops/core/quantized.hpp"
#include "ops/core/stored_terms.hpp"
#include "tenfuse/decoding_descriptors.hpp"
#include "tenfuse/matmul_plan.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse {
namespace {

/// Makes a row of a vector `a`, and a column of a vector `b`.
struct VectorAxes {
  bool row;
  bool column;

  Tensor left(const Tensor& a) const { return row ? expand_dims(a, 0) : a; }
  Tensor right(const Tensor& b) const { return column ? expand_dims(b, 1) : b; }
  /// For a tensor that broadcasts to `a @ b`.
  Tensor result(Tensor x) const {
    if (x.ndim() == 0) return x;
    if (column) x = expand_dims(x, -1);
    return row ? expand_dims(x, -2) : x;
  }
  /// For one that has its shape.
  Tensor whole_result(const Tensor& x) const {
    return x.ndim() == 0 ? reshape(x, {1, 1}) : result(x);
  }
};

/// What a gradient must look like. The operand itself need not be kept for that.
struct Form {
  Shape shape;
  DType dtype;
  bool column_major;

  explicit Form(const Tensor& x)
      : shape(x.shape()),
        dtype(x.dtype()),
        column_major(x.ndim() > 1 && shape[-2] > 1 && shape[-1] > 1 && x.strides()[-2] == 1 &&
                     x.strides()[-1] != 1) {}
};

/// Moves the batch axes `summed` (counted from the end) of [batch..., k, n] into k.
Tensor fold_into_rows(const Tensor& x, const Shape& summed) {
  if (summed.empty()) return x;
  Shape order;
  Shape shape = x.shape();
  for (int64_t axis = -x.ndim(); axis < -2; ++axis) {
    if (std::ranges::count(summed, axis) == 0) order.push_back(axis);
  }
  for (const int64_t axis : summed) {
    order.push_back(axis);
    shape[-2] *= std::exchange(shape[axis], 1);
  }
  order.push_back(-2);
  order.push_back(-1);
  return reshape(permute_dims(x, order), shape);
}

/// `leftᵀ @ right`, summed over the batch axes that `form` lacks. Those become part of k, so that
/// it is one GEMM with one rounding.
Tensor summed_matmul(const Tensor& left, const Tensor& right, const Form& form) {
  Shape summed;
  for (int64_t axis = -std::min(left.ndim(), right.ndim()); axis < -2; ++axis) {
    const bool lacks = axis < -form.shape.size() || form.shape[axis] == 1;
    if (lacks && left.shape()[axis] != 1) summed.push_back(axis);
  }
  const auto multiply = [&](const Tensor& x, const Tensor& y) {
    return apply_gemm("matmul", matrix_transpose(fold_into_rows(x, summed)),
                      fold_into_rows(y, summed), conversion_to(form.dtype), {})[0];
  };
  // Only a right operand can be quantized.
  const bool swaps = form.column_major && !is_quantized(right);
  return reshape(swaps ? matrix_transpose(multiply(right, left)) : multiply(left, right),
                 form.shape);
}

}  // namespace

DType matmul_dtype(DType dtype) {
  if (itemsize(dtype) > 1) return dtype;
  return is_floating(dtype) ? DType::BFloat16 : DType::Int32;
}

Shape check_matmul(const char* op, const Tensor& a, const Tensor& b) {
  check_defined(op, {a, b});
  const Shape shape = plan_matmul(a.shape(), b.shape(), op).out_shape;
  check_dense(op, a);
  if (is_quantized(b)) {
    check_floating(op, a);
  } else if (a.dtype() != b.dtype()) {
    fail<DTypeMismatch>(op, "the operands are ", a.dtype(), " and ", b.dtype(),
                        "; they must share a dtype, so convert one with astype");
  }
  if (a.dtype() == DType::Bool) {
    fail<DTypeMismatch>(op, "the operands are bool; convert them to uint8 or a floating dtype");
  }
  common_device(op, {a, b});
  return shape;
}

ProgramCall gemm_call(const char* op, const Tensor& a, const Tensor& b, const Formula& formula,
                      Operands operands) {
  const Shape shape = check_matmul(op, a, b);
  std::vector<Operand> list(1);
  list.insert(list.end(), operands.begin(), operands.end());
  for (const Operand& operand : operands) {
    if (const Tensor* x = tensor_of(operand)) {
      common_device(op, {a, *x});
      check_broadcasts(op, "an operand", *x, shape);
    }
  }
  check_numbers(op, formula, list, matmul_dtype(a.dtype()));
  const Program& program = program_for(formula, list, matmul_dtype(a.dtype()));
  return {op, program, shape, a.device(), std::move(list), a, b};
}

std::vector<Tensor> apply_gemm(const char* op, const Tensor& a, const Tensor& b,
                               const Formula& formula, Operands operands) {
  std::vector<Tensor> outputs = apply_call(gemm_call(op, a, b, formula, operands));
  outputs.resize(formula.results().size());
  return outputs;
}

void run_gemm(const ProgramCall& call, const Program& program, std::span<const Tensor> outputs) {
  const VectorAxes vectors{call.a.ndim() == 1, call.b.ndim() == 1};
  if (!vectors.row && !vectors.column)
    return launch_gemm(call.op, program, call.a, call.b, call.shape, call.operands, outputs);
  if (has_reduction(program)) {
    return reduce_stored_terms(
        program, call.shape, outputs,
        [&](const Program& storing, auto targets) { run_gemm(call, storing, targets); });
  }
  const auto guard = no_grad();
  std::vector<Operand> operands = call.operands;
  for (Operand& operand : operands) {
    if (const Tensor* x = tensor_of(operand)) operand = vectors.result(*x);
  }
  std::vector<Tensor> targets;
  for (const Tensor& output : outputs) targets.push_back(vectors.whole_result(output));
  launch_gemm(call.op, program, vectors.left(call.a), vectors.right(call.b), targets[0].shape(),
              operands, targets);
}

std::vector<Tensor> forward_pair(const ProgramCall& first, const Tensor& product,
                                 const ProgramCall& second) {
  if (first.a.ndim() == 1 || product.size() == 0 || has_reduction(second.program) ||
      accumulator_of(second.program) == nullptr) {
    run_gemm(first, first.program, {&product, 1});
    return forward(second, 0);
  }
  std::vector<Tensor> outputs = allocate_outputs(second.program, second.shape, second.device);
  // A quantized weight stands for any dtype.
  const Tensor first_b = first.b.astype(first.a.dtype());
  const Tensor second_b = second.b.astype(first.a.dtype());
  const GemmArguments of_first(first.op, first.program, first.a, first_b, first.shape,
                               first.operands, {&product, 1});
  const GemmArguments of_second(second.op, second.program, second.a, second_b, second.shape,
                                second.operands, outputs);
  const GemmPreference preference{.allow_tf32 = get_allow_tf32()};
  dispatch(GemmPairDesc{of_first.desc(preference), of_second.desc(preference)});
  return outputs;
}

void write_gemm(const ProgramCall& call, const Tensor& out) {
  check_writable_tensor(call.op, out);
  const auto clashes = [&](const Operand& operand) {
    const Tensor* x = tensor_of(operand);
    return x != nullptr && may_overlap(*x, out) && !is_same_view(*x, out);
  };
  if (may_overlap(call.a, out) || may_overlap(call.b, out) ||
      std::ranges::any_of(call.operands, clashes))
    return assign(out, forward(call, 0)[0]);
  run_gemm(call, call.program, {&out, 1});
  out.storage()->mark_written();
}

ProgramBackward::Through matmul_backward(const Tensor& a, const Tensor& b) {
  return [a_form = Form(a), b_form = Form(b)](Tensor grad, const Tensor& a, const Tensor& b) {
    const VectorAxes vectors{a_form.shape.size() == 1, b_form.shape.size() == 1};
    grad = vectors.whole_result(grad);
    // The gradient of a sum is broadcast, and the fast kernels need a dense one.
    if (grad.strides()[-1] == 0 || grad.strides()[-2] == 0) grad = contiguous(grad);
    std::array<Tensor, 2> gradients;
    if (b.defined()) {
      const Tensor right = vectors.right(b).astype(grad.dtype());
      gradients[0] = summed_matmul(matrix_transpose(grad), matrix_transpose(right), a_form);
    }
    if (a.defined())
      gradients[1] = summed_matmul(vectors.left(a).astype(grad.dtype()), grad, b_form);
    return gradients;
  };
}

}  // namespace tenfuse
