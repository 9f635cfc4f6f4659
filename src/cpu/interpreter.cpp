#include "cpu/interpreter.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace tenfuse::cpu {
namespace {

constexpr int64_t kChunkBytes = kChunk * sizeof(double);

std::byte* thread_workspace(int64_t bytes) {
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };
  thread_local std::vector<Line> lines;
  if (std::ssize(lines) * kCacheLine < bytes) lines.resize(ceil_div(bytes, kCacheLine));
  return reinterpret_cast<std::byte*>(lines.data());
}

void fill_chunk(const Scalar& value, const Matrix& chunk) {
  std::byte element[sizeof(double)];
  value.store(element, chunk.dtype);
  copy_block({element, chunk.dtype}, chunk, {1, kChunk});
}

bool is_transposed(const Matrix& matrix) {
  return matrix.row_step != 0 && std::abs(matrix.row_step) < std::abs(matrix.column_step);
}

}  // namespace

Interpreter::Interpreter(const BoundProgram& bound, int64_t plane)
    : bound_(bound), program_(bound.program), plane_(plane) {
  const int steps = static_cast<int>(program_.steps.size());
  const int64_t all_buffers = program_.buffers * program_.buffer_bytes;
  const int64_t all_values = steps * int64_t{sizeof(Value)};
  buffers_ = thread_workspace(all_buffers + steps * kChunkBytes + all_values +
                              kMaxOutputs * int64_t{sizeof(Matrix)});
  std::byte* chunks = buffers_ + all_buffers;
  values_ = reinterpret_cast<Value*>(chunks + steps * kChunkBytes);
  outputs_ = reinterpret_cast<Matrix*>(values_ + steps);

  for (size_t index = 0; index < bound.outputs.size(); ++index) {
    outputs_[index] = bound.planes.matrix(bound.outputs[index], plane);
    note_layout(outputs_[index]);
  }
  for (int index = 0; index < steps; ++index) bind(index, chunks + index * kChunkBytes);
  if (program_.layer.kernel != nullptr && !bound.outputs.empty()) bind_layer();
}

void Interpreter::bind_layer() {
  const auto input = [&](int slot) {
    return slot < 0 ? Matrix{} : bound_.planes.matrix(bound_.inputs[slot], plane_);
  };
  const LayerOperands layer = {.result = outputs_[0],
                               .bias = input(program_.layer.bias),
                               .skip = input(program_.layer.skip),
                               .residual = input(program_.layer.residual),
                               .preactivation = bound_.outputs.size() > 1 ? outputs_[1] : Matrix{}};
  for (const Matrix& operand :
       {layer.result, layer.bias, layer.skip, layer.residual, layer.preactivation}) {
    if (operand.data != nullptr && !operand.has_dense_rows()) return;
  }
  if (layer.preactivation.data == nullptr || layer.preactivation.data != layer.residual.data)
    layer_ = layer;
}

void Interpreter::run_layer(const Region& region, const Matrix& accumulator) const {
  const auto finish = [&](const Region& block, const Matrix& sums) {
    program_.layer.kernel(
        {sums, layer_->result.at(block), layer_->bias.at(block), layer_->skip.at(block),
         layer_->residual.at(block), layer_->preactivation.at(block)},
        block.extent);
  };
  if (accumulator.has_dense_rows()) return finish(region, accumulator);
  const int64_t width =
      std::min(round_up(region.extent.columns, kChunk), program_.capacity / kChunk);
  const Matrix sums = buffer(0, DType::Float32, width);
  const Extent limit = {program_.capacity / width / kChunk * kChunk, width};
  for_each_piece(region, limit, [&](const Region& block) {
    copy_block(accumulator.at(block.row - region.row, block.column - region.column), sums,
               block.extent);
    finish(block, sums);
  });
}

void Interpreter::note_layout(const Matrix& operand) {
  has_transposed_ = has_transposed_ || is_transposed(operand);
  if (operand.row_step != 0 && operand.has_dense_rows()) streams_[stream_count_++] = &operand;
}

/// Finds the axes along which a step varies. If there are none, computes it into `chunk` for good.
void Interpreter::bind(int index, std::byte* chunk) {
  const Step& step = program_.steps[index];
  Value& value = values_[index];
  value.source = {};
  value.varies_by_row = value.varies_by_column = step.kind == Step::Kind::Accumulator;
  if (step.kind == Step::Kind::Input || step.kind == Step::Kind::Position) {
    const View& view = bound_.inputs[step.slot];
    value.varies_by_row = bound_.planes.row_stride(view) != 0;
    value.varies_by_column = view.strides[bound_.planes.column_axis] != 0;
    if (step.kind == Step::Kind::Input) value.source = bound_.planes.matrix(view, plane_);
    note_layout(value.source);
  }
  for (const int argument : step.arguments) {
    if (argument < 0) break;
    value.varies_by_row = value.varies_by_row || values_[argument].varies_by_row;
    value.varies_by_column = value.varies_by_column || values_[argument].varies_by_column;
  }
  if (value.varies_by_row || value.varies_by_column) return;
  value.block = value.source;
  evaluate(index, {.extent = {1, kChunk}}, Matrix::dense(chunk, step.dtype, kChunk));
}

void Interpreter::run(const Region& region, const Matrix& accumulator) {
  if (layer_) return run_layer(region, accumulator);
  const auto run_part = [&](int64_t first, int64_t columns) {
    const bool tall = (has_transposed_ || is_transposed(accumulator)) &&
                      (region.extent.rows > 1 || program_.has_sums);
    const int64_t widest = tall ? program_.capacity / kChunk : program_.capacity;
    const int64_t width = std::min(round_up(columns, kChunk), widest);
    const bool fits = region.extent.rows * width <= program_.capacity;
    for_each_piece({0, first, {region.extent.rows, columns}},
                   {fits ? region.extent.rows : program_.capacity / width, width},
                   [&](const Region& piece) {
                     run_block({region.row + piece.row, region.column + piece.column, piece.extent},
                               accumulator.at(piece));
                   });
  };
  // Kernels take whole chunks. The columns that are left over are copied into padded buffers.
  const int64_t whole = region.extent.columns / kChunk * kChunk;
  if (whole > 0) run_part(0, whole);
  if (whole < region.extent.columns) run_part(whole, region.extent.columns - whole);
}

void Interpreter::run_into(std::span<const Matrix> results, const Region& region,
                           const Matrix& accumulator) {
  std::ranges::copy(results, outputs_);
  origin_ = region;
  run(region, accumulator);
}

Matrix Interpreter::output_at(int output, const Region& block) const {
  return outputs_[output].at(block.row - origin_.row, block.column - origin_.column);
}

Matrix Interpreter::buffer(int index, DType dtype, int64_t columns) const {
  return Matrix::dense(buffers_ + index * program_.buffer_bytes, dtype, round_up(columns, kChunk));
}

void Interpreter::run_block(const Region& block, const Matrix& accumulator) {
  const auto [rows, columns] = block.extent;
  const bool is_whole = columns % kChunk == 0;
  const int steps = static_cast<int>(program_.steps.size());
  for (int index = 0; index < steps; ++index) {
    const Step& step = program_.steps[index];
    Value& value = values_[index];
    if (!value.varies_by_row && !value.varies_by_column) continue;
    if (step.kind == Step::Kind::Input || step.kind == Step::Kind::Accumulator) {
      value.block = step.kind == Step::Kind::Input ? value.source.at(block) : accumulator;
      if (is_whole && value.block.has_dense_rows() && !step.needs_copy) continue;
    }
    const Extent extent = {value.varies_by_row ? rows : 1,
                           value.varies_by_column ? columns : kChunk};
    Matrix target = buffer(step.buffer, step.dtype, extent.columns);
    if (index == steps - 1 && program_.direct_output && is_whole && extent.rows == rows &&
        value.varies_by_column && outputs_[*program_.direct_output].has_dense_rows()) {
      target = output_at(*program_.direct_output, block);
    }
    // Stale padding would decay into subnormal numbers, which stall Intel's vector units.
    if (!is_whole && step.kind != Step::Kind::Kernel)
      std::memset(target.data, 0, extent.rows * target.row_step);
    evaluate(index, {block.row, block.column, extent}, target);
  }
  for (int output = 0; output < std::ssize(program_.results); ++output) store(output, block);
}

void Interpreter::evaluate(int index, const Region& block, const Matrix& target) {
  const Step& step = program_.steps[index];
  Value& value = values_[index];
  switch (step.kind) {
    case Step::Kind::Input:
    case Step::Kind::Accumulator:
      copy_block(value.block, target, block.extent);
      break;
    case Step::Kind::Position:
      write_positions(bound_.inputs[step.slot], block, target);
      break;
    case Step::Kind::Scalar:
      fill_chunk(bound_.scalars[step.slot], target);
      break;
    case Step::Kind::Constant:
      fill_chunk(step.constant, target);
      break;
    case Step::Kind::Kernel: {
      const auto argument = [&](int position) {
        return step.arguments[position] < 0 ? nullptr : &values_[step.arguments[position]].block;
      };
      step.kernel(target, {argument(0), argument(1), argument(2)},
                  {block.extent.rows, round_up(block.extent.columns, kChunk)});
    }
  }
  value.block = {target.data, target.dtype, value.varies_by_row ? target.row_step : 0,
                 value.varies_by_column ? target.column_step : 0};
}

void Interpreter::write_positions(const View& view, const Region& region,
                                  const Matrix& target) const {
  const int64_t stride = view.strides[bound_.planes.column_axis];
  const int64_t columns = region.extent.columns;
  const int64_t start = bound_.planes.offset(view, plane_) + region.column * stride;
  for (int64_t row = 0; row < region.extent.rows; ++row) {
    const int64_t first = start + (region.row + row) * bound_.planes.row_stride(view);
    auto* positions = target.row<int64_t>(row);
    for (int64_t column = 0; column < columns; ++column)
      positions[column] = first + column * stride;
  }
}

void Interpreter::store(int output, const Region& block) {
  Matrix result = values_[program_.results[output]].block;
  if (!bound_.kinds[output].is_reduced()) {
    const Matrix target = output_at(output, block);
    if (result.data != target.data) copy_block(result, target, block.extent);
    return;
  }
  if (!result.has_dense_rows()) {
    const Matrix repeated = buffer(program_.buffers - 1, result.dtype, block.extent.columns);
    copy_block(result, repeated, block.extent);
    result = repeated;
  }
  bound_.sums->add(output, result, block);
}

}  // namespace tenfuse::cpu
