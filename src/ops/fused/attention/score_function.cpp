#include "ops/fused/attention/score_function.hpp"

#include <algorithm>

#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::attention {
namespace {

using ArgumentKind = Argument::Kind;

Expr append(std::vector<Argument>& arguments, Argument argument) {
  arguments.push_back(std::move(argument));
  return Expr::operand(static_cast<int>(arguments.size()) - 1);
}

/// Slices an axis unless it broadcasts, or is wanted whole.
Tensor range_of(const Tensor& x, int64_t axis, int64_t first, int64_t last) {
  const int64_t size = x.shape()[axis];
  return size == 1 || size == last - first ? x : slice(x, axis, first, last);
}

/// The view [b, h, rows, columns] whose element (i, j) is `x[b, h, i, j - i + rows - 1]`. The third
/// axis of `x` may broadcast.
Tensor skewed(const Tensor& x, int64_t rows) {
  Shape shape = x.shape();
  Strides strides = x.strides();
  strides[kQueries] = (shape[kQueries] == 1 ? 0 : strides[kQueries]) - strides[kKeys];
  shape[kQueries] = rows;
  shape[kKeys] -= rows - 1;
  return {x.storage(), x.dtype(), shape, strides,
          x.byte_offset() + (rows - 1) * strides[kKeys] * itemsize(x.dtype())};
}

}  // namespace

Expr ScoreFunction::coordinate(int axis) {
  const auto found = std::ranges::find_if(arguments, [&](const Argument& argument) {
    return argument.kind == ArgumentKind::Coordinate && argument.axis == axis;
  });
  if (found != arguments.end()) return Expr::operand(static_cast<int>(found - arguments.begin()));
  return append(arguments, {.kind = ArgumentKind::Coordinate, .axis = axis});
}

Expr ScoreFunction::number(Scalar number) {
  return append(arguments, {.kind = ArgumentKind::Number, .number = number});
}

Expr ScoreFunction::tensor(const Tensor& tensor, ArgumentKind kind) {
  return append(arguments, {.kind = kind, .tensor = tensor});
}

Shape ScoreFunction::natural_shape(const Shape& scores) const {
  Shape shape = Shape::filled(4, 1);
  for (const Argument& argument : arguments) {
    for (int axis = 0; axis < 4; ++axis) {
      const bool varies = argument.tensor.defined()
                              ? argument.tensor.shape()[axis] > 1 ||
                                    (argument.kind == ArgumentKind::Diagonals && axis >= kQueries)
                              : argument.kind == ArgumentKind::Coordinate && argument.axis == axis;
      if (varies) shape[axis] = scores[axis];
    }
  }
  return shape;
}

std::vector<Chunk> chunks_of(const Shape& shape, int64_t elements, int64_t multiple) {
  const int64_t fitting = elements / shape[kBatch] / shape[kHeads] / shape[kKeys];
  const int64_t queries = shape[kQueries];
  const int64_t step =
      fitting >= queries ? queries : std::max<int64_t>(fitting / multiple, 1) * multiple;
  std::vector<Chunk> chunks;
  for (int64_t first = 0; first < queries; first += step)
    chunks.push_back({first, std::min(first + step, queries), shape[kKeys]});
  return chunks;
}

Tensor part_for(const Chunk& chunk, const Tensor& tensor, ArgumentKind kind, int64_t queries) {
  if (kind == ArgumentKind::Diagonals)
    return range_of(tensor, kKeys, queries - chunk.last, queries - chunk.first + chunk.keys - 1);
  return range_of(range_of(tensor, kQueries, chunk.first, chunk.last), kKeys, 0, chunk.keys);
}

Tensor toeplitz(const Tensor& diagonals, int64_t rows) {
  return autograd::record("fused_attention", skewed(diagonals, rows), {diagonals}, {},
                          [](const autograd::Backward& backward) {
                            return autograd::Gradients{sum_diagonals(backward.grad())};
                          });
}

Tensor sum_diagonals(const Tensor& x) {
  const int64_t rows = x.shape()[kQueries];
  Shape shape = x.shape();
  shape[kKeys] += rows - 1;
  // Each row is shifted so that a diagonal becomes a column, which is summed in a fixed order.
  const Tensor shifted = zeros(shape, {.dtype = x.dtype(), .device = x.device()});
  assign(skewed(shifted, rows), x.detach());
  return autograd::record("fused_attention", sum(shifted, kQueries, true), {x}, {},
                          [rows](const autograd::Backward& backward) {
                            return autograd::Gradients{toeplitz(backward.grad(), rows)};
                          });
}

Tensor Grid::coordinate(int axis, const Chunk& chunk) {
  if (!counting_.defined()) counting_ = arange(0, std::ranges::max(shape_), 1, {.device = device_});
  const int64_t first = axis == kQueries ? chunk.first : 0;
  Shape shape = Shape::filled(4, 1);
  shape[axis] = axis == kQueries ? chunk.queries() : axis == kKeys ? chunk.keys : shape_[axis];
  return reshape(slice(counting_, 0, first, first + shape[axis]), shape);
}

std::vector<Operand> Grid::operands(const ScoreFunction& function, const Chunk& chunk) {
  const auto operand = [&](const Argument& argument) -> Operand {
    switch (argument.kind) {
      case ArgumentKind::Score:
        return positions(Shape::filled(4, 1), device_);
      case ArgumentKind::Coordinate:
        return coordinate(argument.axis, chunk);
      case ArgumentKind::Number:
        return argument.number;
      case ArgumentKind::Strided:
      case ArgumentKind::Diagonals:
        break;
    }
    const Tensor part = part_for(chunk, argument.tensor, argument.kind, shape_[kQueries]);
    return argument.kind == ArgumentKind::Strided ? part : toeplitz(part, chunk.queries());
  };
  std::vector<Operand> list;
  list.reserve(function.arguments.size());
  for (const Argument& argument : function.arguments) list.push_back(operand(argument));
  return list;
}

Tensor Grid::evaluate(const ScoreFunction& function, const Chunk& chunk, DType dtype) {
  return apply_map(op_, Formula(Result{function.value, dtype}), operands(function, chunk))[0];
}

}  // namespace tenfuse::attention
