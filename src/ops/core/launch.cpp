#include "ops/core/launch.hpp"

#include <algorithm>
#include <limits>

#include "backend/dispatch.hpp"
#include "core/layout.hpp"
#include "core/tensor_state.hpp"
#include "expr/derive.hpp"
#include "expr/program_data.hpp"
#include "ops/core/program_views.hpp"
#include "ops/core/quantized.hpp"
#include "ops/core/stored_terms.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse {

View broadcast_view(const Tensor& tensor, const Shape& shape) {
  const detail::TensorState& x = tensor.state();
  return {x.storage.get(), x.byte_offset, x.dtype, shape,
          broadcast_strides(x.shape, x.strides, shape)};
}

std::vector<View> gather_views(const char* op, const Program& program, const Shape& shape,
                               Operands operands, std::span<const Tensor> outputs) {
  if (!fits_a_kernel(program)) {
    fail<InvalidArgument>(op, "one kernel reads at most ", kMaxInputs, " tensors and ", kMaxScalars,
                          " numbers, and this needs ", program.inputs().size(), " and ",
                          program.scalars().size(), "; split the function over several calls");
  }
  std::vector<View> views;
  views.reserve(outputs.size() + program.inputs().size() + 2);
  for (const Tensor& output : outputs) views.push_back(broadcast_view(output, shape));
  for (const ProgramArgument& input : program.inputs()) {
    if (input.source == InputSource::Memory) check_dense(op, operands[input.operand].tensor());
    views.push_back(input.source == InputSource::Accumulator
                        ? View{nullptr, 0, input.dtype, shape, Strides::filled(shape.size(), 0)}
                        : broadcast_view(operands[input.operand].tensor(), shape));
  }
  return views;
}

std::vector<Scalar> gather_scalars(const char* op, const Program& program, Operands operands) {
  std::vector<Scalar> scalars;
  scalars.reserve(program.scalars().size());
  for (const ProgramArgument& scalar : program.scalars()) {
    const Scalar& number = scalars.emplace_back(operands[scalar.operand].number());
    if (scalar.dtype == DType::Int32 && number.dtype() == DType::Int64 &&
        !std::in_range<int32_t>(number.to_int64())) {
      fail<InvalidArgument>(op, number, " does not fit in int32; convert the tensor to int64");
    }
  }
  return scalars;
}

namespace {

void drop_axis(std::span<View> views, int64_t axis) {
  for (View& view : views) {
    view.shape.erase(axis);
    view.strides.erase(axis);
  }
}

/// Joins `axis` to the next one, if one stride walks the two in every view.
bool merge_with_next(std::span<View> views, int64_t axis) {
  const auto stride = [&](const View& view) {
    return merged_stride(view.shape, view.strides, axis, axis + 2);
  };
  if (!std::ranges::all_of(views, [&](const View& view) { return stride(view).has_value(); }))
    return false;
  for (View& view : views) {
    view.strides[axis + 1] = *stride(view);
    view.shape[axis + 1] *= view.shape[axis];
  }
  drop_axis(views, axis);
  return true;
}

/// Merges the axes before `last` as far as possible.
void merge_axes(std::span<View> views, int64_t last) {
  for (int64_t axis = last - 2; axis >= 0; --axis) merge_with_next(views, axis);
}

void add_leading_axis(std::span<View> views) {
  for (View& view : views) {
    view.shape.insert(0, 1);
    view.strides.insert(0, 1);
  }
}

/// Puts the axes in the order of the first view's memory.
void sort_axes(std::span<View> views) {
  const Shape order = axes_by_stride(views[0].strides);
  if (std::ranges::is_sorted(order)) return;
  for (View& view : views) {
    const View old = view;
    for (int64_t axis = 0; axis < order.size(); ++axis) {
      view.shape[axis] = old.shape[order[axis]];
      view.strides[axis] = old.strides[order[axis]];
    }
  }
}

void set_reduced_strides(const Program& program, std::span<View> views) {
  for (size_t i = 0; i < program.outputs().size(); ++i) {
    const ReduceAxis axis = program.outputs()[i].axis;
    if (axis != ReduceAxis::None)
      views[i].strides = axis == ReduceAxis::Rows ? Strides{0, 1} : Strides{1, 0};
  }
}

/// Brings the views to [rows, columns]. Returns the copies of those inputs that have no such view.
std::vector<Tensor> view_as_matrices(const Program& program, std::span<View> views) {
  std::vector<Tensor> copies;
  const int64_t rank = views[0].shape.size();
  for (View& view : views) {
    if (merged_stride(view.shape, view.strides, 0, rank - 1)) continue;
    const Tensor input(view.storage->shared_from_this(), view.dtype, view.shape, view.strides,
                       view.byte_offset);
    view = broadcast_view(copies.emplace_back(clone(input)), view.shape);
  }
  merge_axes(views, rank - 1);
  if (rank == 1) add_leading_axis(views);
  set_reduced_strides(program, views);
  return copies;
}

/// With no elements there is no kernel, but a sum of nothing is still 0.
void reduce_nothing(const Program& program, std::span<const Tensor> outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].size() > 0) assign(outputs[i], identity(program.outputs()[i].op));
  }
}

bool reduces_each_matrix(const Program& program, const Shape& shape,
                         std::span<const Tensor> outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (program.outputs()[i].axis == ReduceAxis::Rows && outputs[i].size() != shape[-1])
      return true;
  }
  return false;
}

/// A GEMM reduces a row tile by tile. With many or wide operands the tile depends on how they lie,
/// which a single row does not show.
bool may_reduce_by_the_batch(const Program& program) {
  constexpr size_t kMostOperands = 4;
  const auto is_wide = [](const auto& each) { return itemsize(each.dtype) == 8; };
  return has_reduction(program, ReduceAxis::Columns) &&
         (program.inputs().size() + program.outputs().size() > kMostOperands ||
          std::ranges::any_of(program.inputs(), is_wide));
}

Shape with_matrix(Shape shape, int64_t rows, int64_t columns) {
  shape[-2] = rows;
  shape[-1] = columns;
  return shape;
}

}  // namespace

Tensor positions(const Shape& shape, Device device) {
  // A Tensor cannot be made to reach outside its storage, so an empty one is reshaped by hand.
  Tensor result(std::make_shared<Storage>(device, nullptr, 0), DType::Int64, {0}, {1});
  result.state().shape = shape;
  result.state().strides = contiguous_strides(shape);
  result.state().size = shape.numel();
  return result;
}

OperandType type_of(const Operand& operand) {
  using Kind = OperandType::Kind;
  if (!operand.is_tensor()) return {Kind::Number, operand.number().dtype()};
  if (!operand.tensor().defined()) return {};
  const detail::TensorState& x = operand.tensor().state();
  if (x.size > 0 && x.storage->bytes() == 0) return {Kind::Position, x.dtype};
  return {x.shape.empty() ? Kind::ZeroDim : Kind::Tensor, x.dtype};
}

const Program& program_for(const Formula& formula, Operands operands,
                           std::optional<DType> accumulator) {
  std::array<OperandType, kMaskBits> types;
  if (operands.size() > types.size()) {
    fail<InvalidArgument>("expression", "it has more than ", types.size(), " operands and numbers");
  }
  std::ranges::transform(operands, types.begin(), type_of);
  if (accumulator) types[0] = {OperandType::Kind::Accumulator, *accumulator};
  return formula.for_operands({types.data(), operands.size()});
}

std::vector<Tensor> allocate_outputs(const Program& program, const Shape& shape, Device device) {
  std::vector<Tensor> outputs;
  outputs.reserve(program.outputs().size());
  for (const ProgramOutput& output : program.outputs()) {
    Shape own = output.axis == ReduceAxis::Rows ? Shape{shape[-1]} : shape;
    if (output.axis == ReduceAxis::Columns) own[-1] = 1;
    outputs.push_back(empty(own, {.dtype = output.dtype, .device = device}));
  }
  return outputs;
}

void launch_map(const char* op, const Program& program, const Shape& shape, Operands operands,
                std::span<const Tensor> outputs) {
  if (shape.numel() == 0) return reduce_nothing(program, outputs);
  if (reduces_each_matrix(program, shape, outputs)) {
    return reduce_stored_terms(program, shape, outputs, [&](const Program& storing, auto targets) {
      launch_map(op, storing, shape, operands, targets);
    });
  }
  std::vector<View> views = gather_views(op, program, shape, operands, outputs);
  std::vector<Tensor> copies;
  if (has_reduction(program)) {
    copies = view_as_matrices(program, views);
  } else if (shape.empty()) {
    add_leading_axis(views);
  } else if (shape.size() > 1) {
    sort_axes(views);
    merge_axes(views, shape.size());
  }
  const std::span<const View> all = views;
  dispatch(MapDesc{.program = program,
                   .shape = views[0].shape,
                   .inputs = all.subspan(outputs.size()),
                   .scalars = gather_scalars(op, program, operands),
                   .outputs = all.first(outputs.size())});
}

GemmArguments::GemmArguments(const char* op, const Program& program, const Tensor& a,
                             const Tensor& b, const Shape& shape, Operands operands,
                             std::span<const Tensor> outputs)
    : program_(program),
      views_(gather_views(op, program, shape, operands, outputs)),
      scalars_(gather_scalars(op, program, operands)) {
  const int64_t k = a.shape()[-1];
  views_.push_back(broadcast_view(a, with_matrix(shape, shape[-2], k)));
  views_.push_back(broadcast_view(b, with_matrix(shape, k, shape[-1])));
  merge_axes(views_, shape.size() - 2);

  // A batch of one disappears, and a batch that shares its B is more rows of one GEMM.
  const std::span<View> b_view = std::span(views_).last(1);
  const std::span<View> others = std::span(views_).first(views_.size() - 1);
  while (b_view[0].shape.size() > 2) {
    const int64_t axis = b_view[0].shape.size() - 3;
    const bool shares_b = b_view[0].shape[axis] == 1 || b_view[0].strides[axis] == 0;
    if (!shares_b || !merge_with_next(others, axis)) break;
    drop_axis(b_view, axis);
  }
  set_reduced_strides(program, views_);
}

GemmDesc GemmArguments::desc(const GemmPreference& preference) const {
  const size_t output_count = program_.outputs().size();
  return {.program = program_,
          .a = views_[views_.size() - 2],
          .b = views_.back(),
          .inputs = std::span(views_).subspan(output_count, program_.inputs().size()),
          .scalars = scalars_,
          .outputs = std::span(views_).first(output_count),
          .preference = preference};
}

void launch_gemm(const char* op, const Program& program, const Tensor& a, const Tensor& b,
                 const Shape& shape, Operands operands, std::span<const Tensor> outputs) {
  if (accumulator_of(program) == nullptr || shape.numel() == 0)
    return launch_map(op, program, shape, operands, outputs);
  if (is_quantized(b) && b.dtype() != a.dtype())
    return launch_gemm(op, program, a, b.astype(a.dtype()), shape, operands, outputs);
  const GemmArguments arguments(op, program, a, b, shape, operands, outputs);
  const GemmDesc desc = arguments.desc({.allow_tf32 = get_allow_tf32()});
  const bool reduces_in_kernel = desc.a.shape.size() == 2 &&
                                 !reduces_each_matrix(program, shape, outputs) &&
                                 !(get_batch_invariant() && may_reduce_by_the_batch(program));
  if (reduces_in_kernel || !has_reduction(program)) return dispatch(desc);
  reduce_stored_terms(program, shape, outputs, [&](const Program& storing, auto targets) {
    launch_gemm(op, storing, a, b, shape, operands, targets);
  });
}

AxisView::AxisView(const Tensor& x, int64_t first, int64_t last) {
  const Shape& shape = x.shape();
  tensor_ = reshape(x.detach(), {shape.range(0, first).numel(), shape.range(first, last).numel(),
                                 shape.range(last, shape.size()).numel()});
}

AxisView::operator View() const { return whole_view(tensor_); }

}  // namespace tenfuse
