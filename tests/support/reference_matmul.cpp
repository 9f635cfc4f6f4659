#include <algorithm>
#include <cmath>

#include "support/formats.hpp"
#include "support/reference.hpp"

namespace tenfuse::reference {
namespace {

using Values = std::vector<double>;

struct Sizes {
  int64_t batch;
  int64_t m;
  int64_t n;
  int64_t k;
};

void add_matmul(const Values& a, const Values& b, Values& c, Sizes sizes) {
  const auto [batch, m, n, k] = sizes;
  for (int64_t row = 0; row < batch * m; ++row) {
    double* __restrict out = c.data() + row * n;
    for (int64_t p = 0; p < k; ++p) {
      const double factor = a[row * k + p];
      const double* __restrict in = b.data() + (row / m * k + p) * n;
      for (int64_t j = 0; j < n; ++j) out[j] += factor * in[j];
    }
  }
}

Values squared(Values values) {
  for (double& value : values) value *= value;
  return values;
}

bool is_exact(const Array& x) {
  return std::ranges::all_of(x.errors, [](double error) { return error == 0; });
}

/// The operands' errors are independent, so they add in squares.
void inherit_errors(const Array& a, const Array& b, Array& c, Sizes sizes) {
  if (!is_exact(a)) add_matmul(squared(a.errors), squared(b.values), c.errors, sizes);
  if (!is_exact(b)) add_matmul(squared(a.values), squared(b.errors), c.errors, sizes);
  for (double& error : c.errors) error = 3 * std::sqrt(error);
}

/// The accumulator's rounding, relative to the norms of a row and a column. Tensor cores truncate,
/// which grows with K, and FP8's keep only about 14 bits.
void add_rounding(const Array& a, const Array& b, Array& c, Sizes sizes) {
  const auto [batch, m, n, k] = sizes;
  const bool is_fp8 = is_floating(c.dtype) && itemsize(c.dtype) == 1;
  const double relative = is_fp8 ? 0x1p-11 : c.epsilon() * (4 + std::sqrt(k) / 2);
  Values rows(batch * m);
  Values columns(batch * n);
  add_matmul(squared(a.values), Values(batch * k, 1), rows, {batch, m, 1, k});
  add_matmul(Values(batch * k, 1), squared(b.values), columns, {batch, 1, n, k});
  for (int64_t row = 0; row < batch * m; ++row) {
    for (int64_t j = 0; j < n; ++j) {
      double& error = c.errors[row * n + j];
      error += relative * std::sqrt(rows[row] * columns[row / m * n + j]);
      if (!std::isfinite(c.values[row * n + j])) error = 0;
    }
  }
}

Shape batch_of(const Array& x) { return x.shape.range(0, x.shape.size() - 2); }

Shape with_matrix(Shape batch, int64_t rows, int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

Array without_axis(Array x, int64_t axis) {
  x.shape.erase(x.shape.size() + axis);
  return x;
}

}  // namespace

Array matmul(const Array& a, const Array& b) {
  if (b.shape.size() == 1) return without_axis(matmul(a, reshape(b, {b.size(), 1})), -1);
  if (a.shape.size() == 1) return without_axis(matmul(reshape(a, {1, a.size()}), b), -2);
  const Shape batch = broadcast_shapes(batch_of(a), batch_of(b));
  const Sizes sizes = {batch.numel(), a.shape[-2], b.shape[-1], a.shape[-1]};
  const Array left = broadcast_to(a, with_matrix(batch, sizes.m, sizes.k));
  const Array right = broadcast_to(b, with_matrix(batch, sizes.k, sizes.n));
  Array c(with_matrix(batch, sizes.m, sizes.n), coarser(a.dtype, b.dtype));
  add_matmul(left.values, right.values, c.values, sizes);
  inherit_errors(left, right, c, sizes);
  add_rounding(left, right, c, sizes);
  return c;
}

Array linear(const Array& x, const Array& weight, const Array& bias, Activation activation,
             const Array& residual) {
  return activate(activation, matmul(x, matrix_transpose(weight)) + bias) + residual;
}

}  // namespace tenfuse::reference
