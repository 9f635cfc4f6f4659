#include "ops/core/stored_terms.hpp"

#include <vector>

#include "backend/dispatch.hpp"
#include "expr/outputs.hpp"
#include "expr/program_data.hpp"
#include "ops/core/launch.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse {
namespace {

Program storing_terms(const Program& program) {
  std::vector<ProgramOutput> outputs;
  for (const ProgramOutput& output : program.outputs()) {
    outputs.push_back(
        {output.instruction, output.is_reduced() ? compute_type(output.dtype) : output.dtype});
  }
  return with_outputs(program, std::move(outputs));
}

void reduce_into(const Tensor& output, const ProgramOutput& kind, const Tensor& terms) {
  const int64_t last = terms.ndim() - (kind.axis == ReduceAxis::Rows ? 1 : 0);
  const bool spans_matrices = kind.axis == ReduceAxis::Rows && output.size() == terms.shape()[-1];
  const int64_t first = spans_matrices ? 0 : last - 1;
  Shape kept = terms.shape();
  for (int64_t axis = first; axis < last; ++axis) kept[axis] = 1;
  const bool counts = !is_floating(terms.dtype()) && kind.op == ReduceOp::Sum;
  const Tensor total =
      empty(kept, {.dtype = counts ? DType::Int64 : terms.dtype(), .device = terms.device()});
  dispatch(ReduceDesc{kind.op, AxisView(terms, first, last), AxisView(total, first, last)});
  assign(Tensor(output.storage(), output.dtype(), kept, total.strides(), output.byte_offset()),
         total);
}

}  // namespace

void reduce_stored_terms(
    const Program& program, const Shape& shape, std::span<const Tensor> outputs,
    const std::function<void(const Program&, std::span<const Tensor>)>& launch) {
  const Program& storing = remembered<storing_terms>(program);
  std::vector<Tensor> targets(outputs.begin(), outputs.end());
  for (size_t i = 0; i < targets.size(); ++i) {
    if (program.outputs()[i].is_reduced())
      targets[i] =
          empty(shape, {.dtype = storing.outputs()[i].dtype, .device = targets[i].device()});
  }
  launch(storing, targets);
  for (size_t i = 0; i < targets.size(); ++i) {
    const ProgramOutput& kind = program.outputs()[i];
    if (!kind.is_reduced()) continue;
    if (shape.numel() > 0) {
      reduce_into(outputs[i], kind, targets[i]);
    } else if (outputs[i].size() > 0) {
      assign(outputs[i], identity(kind.op));
    }
  }
}

}  // namespace tenfuse
