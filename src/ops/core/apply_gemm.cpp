#include "ops/core/apply_gemm.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/copy.hpp"
#include "tenfuse/matmul_plan.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// Makes a row of a vector `a`, and a column of a vector `b`.
struct VectorAxes {
  bool row;
  bool column;

  VectorAxes(const Tensor& a, const Tensor& b) : row(a.ndim() == 1), column(b.ndim() == 1) {}

  Tensor left(const Tensor& a) const { return row ? expand_dims(a, 0) : a; }
  Tensor right(const Tensor& b) const { return column ? expand_dims(b, 1) : b; }
  /// For a tensor that broadcasts to the product.
  Tensor result(Tensor x) const {
    if (x.ndim() == 0) return x;
    if (column) x = expand_dims(x, -1);
    return row ? expand_dims(x, -2) : x;
  }
};

/// A validated product in which `a` and `b` have at least two axes.
struct MatrixProduct {
  /// As the caller sees it, without the axes that vectors lack.
  Shape out_shape;
  VectorAxes vectors;
  Tensor a;
  Tensor b;
  Shape shape;
  /// The first stands for the accumulator.
  std::vector<Operand> operands;
  const Program& program;

  /// Runs `program`, or a form of it with more outputs.
  std::vector<Tensor> run(const char* op, const Program& forward) const {
    std::vector<Tensor> outputs = allocate_outputs(forward, shape, a.device());
    launch_gemm(op, forward, a, b, shape, operands, outputs);
    return outputs;
  }

  std::vector<Tensor> without_vector_axes(std::vector<Tensor> outputs) const {
    if (shape == out_shape) return outputs;
    for (Tensor& output : outputs) output = reshape(output, out_shape);
    return outputs;
  }
};

MatrixProduct as_matrix_product(const char* op, const Tensor& a, const Tensor& b,
                                const Formula& formula, Operands operands) {
  const Shape out_shape = check_matmul(op, a, b);
  const VectorAxes vectors(a, b);
  std::vector<Operand> list(1);
  list.reserve(operands.size() + 1);
  for (const Operand& operand : operands) {
    const Tensor* x = tensor_of(operand);
    if (x != nullptr) {
      common_device(op, {a, *x});
      check_broadcasts(op, "an operand", *x, out_shape);
    }
    list.push_back(x != nullptr ? vectors.result(*x) : operand);
  }
  Shape shape = out_shape;
  if (vectors.column) shape.push_back(1);
  if (vectors.row) shape.insert(shape.size() - 1, 1);
  const Program& program = program_for(formula, list, matmul_dtype(a.dtype()));
  return {out_shape, vectors, vectors.left(a), vectors.right(b), shape, std::move(list), program};
}

/// What a gradient must look like. The operand itself need not be kept for that.
struct Form {
  Shape shape;
  DType dtype;
  bool column_major;

  explicit Form(const Tensor& x)
      : shape(x.shape()),
        dtype(x.dtype()),
        column_major(shape[-2] > 1 && shape[-1] > 1 && x.strides()[-2] == 1 &&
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
Tensor summed_product(const Tensor& left, const Tensor& right, const Form& form) {
  Shape summed;
  for (int64_t axis = -std::min(left.ndim(), right.ndim()); axis < -2; ++axis) {
    const bool lacks = axis < -form.shape.size() || form.shape[axis] == 1;
    if (lacks && left.shape()[axis] != 1) summed.push_back(axis);
  }
  const Formula& formula = conversion_to(form.dtype);
  const auto product = [&](const Tensor& x, const Tensor& y) {
    return apply_gemm("matmul", matrix_transpose(fold_into_rows(x, summed)),
                      fold_into_rows(y, summed), formula, {})[0];
  };
  return reshape(form.column_major ? matrix_transpose(product(right, left)) : product(left, right),
                 form.shape);
}

/// A gradient is wanted of `a` if `b` is given, and of `b` if `a` is.
std::array<Tensor, 2> matrix_gradients(Tensor grad, const Tensor& a, const Tensor& b,
                                       const Form& a_form, const Form& b_form) {
  // The gradient of a sum is broadcast, and the fast kernels need a dense one.
  if (grad.strides()[-1] == 0 || grad.strides()[-2] == 0) grad = contiguous(grad);
  std::array<Tensor, 2> gradients;
  if (b.defined()) {
    gradients[0] =
        summed_product(matrix_transpose(grad), matrix_transpose(b.astype(grad.dtype())), a_form);
  }
  if (a.defined()) gradients[1] = summed_product(a.astype(grad.dtype()), grad, b_form);
  return gradients;
}

/// The node's inputs are `a`, the operands and `b`, so that operand i is input i.
void record_gemm(const char* op, const MatrixProduct& product, const SavedForBackward& keeping,
                 const std::vector<Tensor>& outputs) {
  const ProgramGradient epilogue(op, keeping, product.shape, product.operands,
                                 matmul_dtype(product.a.dtype()));
  std::vector<Tensor> inputs = tensors_of(product.operands);
  inputs[0] = product.a;
  inputs.push_back(product.b);
  std::vector<Tensor> saved = epilogue.to_save(product.operands, outputs);
  saved.push_back(autograd::is_tracked(product.b) ? product.a : Tensor());
  saved.push_back(autograd::is_tracked(product.a) ? product.b : Tensor());

  const auto gradient = [epilogue, a_form = Form(product.a),
                         b_form = Form(product.b)](const autograd::Backward& backward) {
    const bool wants_a = backward.wants.front();
    const bool wants_b = backward.wants.back();
    autograd::Gradients gradients =
        epilogue(backward.grads, backward.saved, wanted_mask(backward) | (wants_b ? bit(0) : 0));
    gradients.emplace_back();
    if (gradients[0].defined()) {
      const std::span<const Tensor> factors = backward.saved.last(2);
      const auto [d_a, d_b] = matrix_gradients(gradients[0], wants_b ? factors[0] : Tensor(),
                                               wants_a ? factors[1] : Tensor(), a_form, b_form);
      gradients.front() = d_a;
      gradients.back() = d_b;
    }
    return gradients;
  };
  autograd::record_node(op, epilogue.differentiable(outputs), inputs, saved, gradient);
}

}  // namespace

DType matmul_dtype(DType dtype) {
  if (itemsize(dtype) > 1) return dtype;
  return is_floating(dtype) ? DType::BFloat16 : DType::Int32;
}

Shape check_matmul(const char* op, const Tensor& a, const Tensor& b) {
  check_defined(op, {a, b});
  const Shape shape = plan_matmul(a.shape(), b.shape(), op).out_shape;
  if (a.dtype() != b.dtype()) {
    fail<DTypeMismatch>(op, "the factors are ", a.dtype(), " and ", b.dtype(),
                        "; they must share a dtype, so convert one with astype");
  }
  if (a.dtype() == DType::Bool) {
    fail<DTypeMismatch>(op, "the factors are bool; convert them to uint8 or a floating dtype");
  }
  common_device(op, {a, b});
  return shape;
}

std::vector<Tensor> apply_gemm(const char* op, const Tensor& a, const Tensor& b,
                               const Formula& formula, Operands operands) {
  const MatrixProduct product = as_matrix_product(op, a, b, formula, operands);
  const Mask tracked =
      tracked_operands(op, product.operands) | (autograd::any_tracked({a, b}) ? bit(0) : 0);
  const auto keeping =
      tracked != 0 ? std::optional(plan_saved(product.program, tracked)) : std::nullopt;
  std::vector<Tensor> outputs = product.run(op, keeping ? keeping->forward : product.program);
  if (keeping && keeping->differentiable != 0) record_gemm(op, product, *keeping, outputs);
  outputs.resize(product.program.outputs().size());
  return product.without_vector_axes(std::move(outputs));
}

std::vector<Tensor> gemm_keeping(const char* op, const Tensor& a, const Tensor& b,
                                 const Formula& formula, Operands operands,
                                 const SavedForBackward& keeping) {
  const MatrixProduct product = as_matrix_product(op, a, b, formula, operands);
  return product.without_vector_axes(product.run(op, keeping.forward));
}

void write_gemm(const char* op, const Tensor& a, const Tensor& b, const Formula& formula,
                Operands operands, const Tensor& out) {
  check_writable_tensor(op, out);
  const auto guard = no_grad();
  const auto clashes = [&](const Operand& operand) {
    const Tensor* x = tensor_of(operand);
    return x != nullptr && may_overlap(*x, out) && !is_same_view(*x, out);
  };
  if (may_overlap(a, out) || may_overlap(b, out) || std::ranges::any_of(operands, clashes)) {
    return assign(out, apply_gemm(op, a, b, formula, operands)[0]);
  }
  const MatrixProduct product = as_matrix_product(op, a, b, formula, operands);
  const Tensor target = reshape(out, product.shape);
  launch_gemm(op, product.program, product.a, product.b, product.shape, product.operands,
              {&target, 1});
  out.storage()->mark_written();
}

std::array<Tensor, 2> product_gradients(const Tensor& grad, const Tensor& a, const Tensor& b,
                                        bool wants_a, bool wants_b) {
  const VectorAxes vectors(a, b);
  const Tensor left = vectors.left(a);
  const Tensor right = vectors.right(b);
  const Tensor matrix = grad.ndim() == 0 ? reshape(grad, {1, 1}) : vectors.result(grad);
  const auto [d_a, d_b] = matrix_gradients(matrix, wants_b ? left : Tensor(),
                                           wants_a ? right : Tensor(), Form(left), Form(right));
  return {wants_a ? reshape(d_a, a.shape()) : d_a, wants_b ? reshape(d_b, b.shape()) : d_b};
}

}  // namespace tenfuse
