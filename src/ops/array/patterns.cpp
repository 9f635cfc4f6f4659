#include "tenfuse/ops/patterns.hpp"

#include "ops/array/axes.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/number_range.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// A matrix of bools: whether each element's diagonal compares with `k` as `relation` says. It is a
/// view with one element for each diagonal.
Tensor diagonals(const char* op, int64_t rows, int64_t columns, BinaryOp relation, int64_t k,
                 Device device) {
  const auto make = [](BinaryOp relation) {
    const auto [index, rows, k] = operands<3>();
    return binary(relation, index - rows, k);
  };
  const Tensor flags = apply_map(op, cached_formula(make, relation),
                                 {positions({rows + columns}, device), rows, k})[0];
  return {flags.storage(), DType::Bool, {rows, columns}, {-1, 1}, rows};
}

Tensor triangle(const char* op, const Tensor& x, BinaryOp relation, int64_t k) {
  check_defined(op, {x});
  if (x.ndim() < 2)
    fail<InvalidArgument>(op, "the tensor is ", x.shape(), "; it needs at least two axes");
  const Tensor y = empty_like(x);
  if (y.size() > 0) {
    const auto make = [](DType dtype) {
      const auto [is_kept, x] = operands<2>();
      return Result{where(is_kept, x, 0), dtype};
    };
    write_map(op, cached_formula(make, x.dtype()),
              {diagonals(op, x.shape()[-2], x.shape()[-1], relation, k, x.device()), x}, {y});
  }
  return autograd::record(op, y, {x}, {}, [op, relation, k](const autograd::Backward& backward) {
    return autograd::Gradients{triangle(op, backward.grad(), relation, k)};
  });
}

}  // namespace

Tensor eye(int64_t n_rows, std::optional<int64_t> n_cols, int64_t k, const TensorOptions& options) {
  const Shape shape = {n_rows, n_cols.value_or(n_rows)};
  if (shape[0] < 0 || shape[1] < 0) fail<InvalidArgument>("eye", shape, " has a negative size");
  const Tensor x = empty(shape, {.dtype = options.dtype, .device = options.device});
  if (x.size() > 0) assign(x, diagonals("eye", shape[0], shape[1], BinaryOp::Equal, k, x.device()));
  return x.set_requires_grad(options.requires_grad);
}

Tensor linspace(double start, double stop, int64_t num, bool endpoint,
                const TensorOptions& options) {
  constexpr const char* kOp = "linspace";
  if (num < 0) fail<InvalidArgument>(kOp, "num is ", num, "; it must be 0 or more");
  const DType dtype = options.dtype.value_or(DType::Float32);
  check_in_range(kOp, start, dtype);
  if (endpoint) check_in_range(kOp, stop, dtype);
  // Each half is counted from its own end, so that both ends are exact.
  const auto make = [](DType dtype) {
    const auto [index, steps, start, stop, step] = operands<5>();
    const DType type = is_floating(dtype) ? compute_type(dtype) : DType::Float64;
    const Expr is_low = index <= steps - index;
    const Expr offset = where(is_low, index, index - steps).astype(type) * step.astype(type);
    return Result{where(is_low, start.astype(type), stop.astype(type)) + offset, dtype};
  };
  // Integers are truncated from float64, which a GPU may lack.
  const Tensor x =
      empty({num}, {.dtype = dtype, .device = is_floating(dtype) ? options.device : Device()});
  const int64_t steps = endpoint ? num - 1 : num;
  const double step = steps > 0 ? (stop / 2 - start / 2) / static_cast<double>(steps) * 2 : 0;
  // A step of the whole range could overflow, and two points need none.
  write_map(kOp, cached_formula(make, dtype),
            {positions({num}, x.device()), steps, start, stop, steps > 1 ? step : 0.0}, {x});
  return x.to(options.device).set_requires_grad(options.requires_grad);
}

std::vector<Tensor> meshgrid(const std::vector<Tensor>& arrays, GridIndexing indexing) {
  const int64_t rank = std::ssize(arrays);
  const auto axis_of = [&](int64_t i) {
    return indexing == GridIndexing::Xy && rank > 1 && i < 2 ? 1 - i : i;
  };
  const Shape ones = Shape::filled(rank, 1);
  Shape shape = ones;
  for (int64_t i = 0; i < rank; ++i) {
    check_defined("meshgrid", {arrays[i]});
    common_device("meshgrid", {arrays[0], arrays[i]});
    if (arrays[i].ndim() > 1)
      fail<ShapeMismatch>("meshgrid", "a tensor is ", arrays[i].shape(), "; it must have one axis");
    shape[axis_of(i)] = arrays[i].size();
  }
  std::vector<Tensor> grids;
  grids.reserve(rank);
  for (int64_t i = 0; i < rank; ++i)
    grids.push_back(broadcast_to(reshape(arrays[i], with_size(ones, axis_of(i), -1)), shape));
  return grids;
}

Tensor tril(const Tensor& x, int64_t k) { return triangle("tril", x, BinaryOp::LessEqual, k); }
Tensor triu(const Tensor& x, int64_t k) { return triangle("triu", x, BinaryOp::GreaterEqual, k); }

}  // namespace tenfuse
