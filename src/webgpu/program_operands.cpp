#include "webgpu/program_operands.hpp"

#include <algorithm>

#include "webgpu/codegen.hpp"
#include "webgpu/rows.hpp"

namespace tenfuse::webgpu {
namespace {

/// A matrix as [outer, extent, inner], where `axis` is the extent.
View rows_along(View matrix, int64_t axis) {
  matrix.shape.insert(axis == 0 ? 0 : 2, 1);
  matrix.strides.insert(axis == 0 ? 0 : 2, 0);
  return matrix;
}

}  // namespace

ProgramOperands::ProgramOperands(Runner& runner, const MapDesc& desc, int64_t band_rows,
                                 int64_t bands, int64_t column_step)
    : runner_(runner),
      desc_(desc),
      band_rows_(band_rows),
      bands_(bands),
      column_step_(column_step) {
  for (size_t slot = 0; slot < desc.outputs.size(); ++slot) {
    const ProgramOutput& output = desc.program.outputs()[slot];
    if (output.axis == ReduceAxis::None) continue;
    partial_sums_.resize(desc.outputs.size());
    const int64_t rows = output.axis == ReduceAxis::Rows ? bands : desc.shape[0];
    const int64_t columns = column_step > 0 ? column_step : desc.shape[1];
    partial_sums_[slot] = runner.scratch(compute_type(output.dtype), {rows, columns});
  }
}

int ProgramOperands::add_to(Launch& launch, const Box& box, bool may_widen) const {
  launch.program = desc_.program;
  launch.scalars = desc_.scalars;
  if (column_step_ > 0) launch.running_sum = ReduceAxis::Columns;
  const size_t first = launch.operands.size();
  launch.operands.reserve(first + desc_.inputs.size() + desc_.outputs.size() + 2);
  for (size_t slot = 0; slot < desc_.inputs.size(); ++slot) {
    if (desc_.inputs[slot].storage == nullptr) continue;
    const bool is_position = desc_.program.inputs()[slot].source == InputSource::Position;
    const Role role = is_position ? Role::Position : Role::Read;
    launch.operands.push_back({input_name(slot), slice(desc_.inputs[slot], box), role});
  }
  for (size_t slot = 0; slot < desc_.outputs.size(); ++slot) {
    const ReduceAxis sum = desc_.program.outputs()[slot].axis;
    Box part = box;
    if (sum == ReduceAxis::Rows) {
      part = box.in_chunks(0, band_rows_);
      // A GEMM's last tile also writes the bands that lie past the last row.
      if (box.origin[0] + box.shape[0] == desc_.shape[0]) part.shape[0] = bands_ - part.origin[0];
    } else if (sum == launch.running_sum) {
      part.shape[1] = column_step_;
    }
    const View& view = sum == ReduceAxis::None ? desc_.outputs[slot] : partial_sums_[slot].view;
    launch.operands.push_back({output_name(slot), slice(view, part), Role::Write});
  }

  const bool is_wide =
      may_widen && box.shape[-1] % 4 == 0 &&
      is_packed(launch.operands[launch.operands.size() - desc_.outputs.size()].view, -1);
  for (Operand& operand : std::span(launch.operands).subspan(first)) {
    operand.packed = is_wide && operand.role != Role::Position && is_packed(operand.view, -1);
  }
  launch.set_width(is_wide ? 4 : 1);
  return is_wide ? 4 : 1;
}

void ProgramOperands::add_up_sums() const {
  for (size_t slot = 0; slot < partial_sums_.size(); ++slot) {
    const ReduceAxis sum = desc_.program.outputs()[slot].axis;
    if (sum == ReduceAxis::None) continue;
    const int64_t axis = sum == ReduceAxis::Rows ? 0 : 1;
    View total = desc_.outputs[slot];
    total.shape[axis] = 1;
    reduce(runner_, {.op = desc_.program.outputs()[slot].op,
                     .input = rows_along(partial_sums_[slot].view, axis),
                     .output = rows_along(total, axis)});
  }
}

}  // namespace tenfuse::webgpu
