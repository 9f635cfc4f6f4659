// Winograd's F(2x2, 3x3). A 2x2 square of results takes 16 multiplications in place of 36, once its
// 4x4 inputs `d` and the filter `g` are transformed along both axes:
//
//     v = (d0 - d2, d1 + d2, d2 - d1, d1 - d3)
//     u = (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
//     y = (m0 + m1 + m2, m1 - m2 - m3), where m = u * v, summed over the channels by a GEMM.
//
// No result reads an input outside its own window, and the only factor is 1/2, so it is about as
// exact as the plain sum. Larger squares save more, but are not.

#include <algorithm>
#include <cmath>
#include <thread>

#include "core/arithmetic.hpp"
#include "ops/conv/routes.hpp"
#include "ops/core/launch.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::windows {
namespace {

using Line = std::vector<Expr>;

Line transform(const Line& x) {
  if (x.size() == 4) return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
  const Expr ends = x[0] + x[2];
  return {x[0], 0.5 * (ends + x[1]), 0.5 * (ends - x[1]), x[2]};
}

/// Two rows of the transform of a square of operands: a kernel cannot write all four.
Results transformed_rows(int side, int first_row) {
  Results results;
  std::vector<Line> columns(side);
  for (int j = 0; j < side; ++j) {
    for (int i = 0; i < side; ++i) columns[j].push_back(Expr::operand(i * side + j));
    columns[j] = transform(columns[j]);
  }
  for (const int i : {first_row, first_row + 1}) {
    Line row;
    for (const Line& column : columns) row.push_back(column[i]);
    for (const Expr& value : transform(row)) results.push_back({value});
  }
  return results;
}

/// From [side, side, ...], inputs or filters, to [4, 4, ...].
void write_transform(const Tensor& target, const Tensor& source) {
  const auto side = static_cast<int>(source.shape()[0]);
  std::vector<Operand> operands;
  for (int i = 0; i < side; ++i) {
    const Tensor row = select(source, 0, i);
    for (int j = 0; j < side; ++j) operands.emplace_back(select(row, 0, j));
  }
  for (const int first_row : {0, 2}) {
    std::vector<Tensor> outputs;
    for (const int i : {first_row, first_row + 1}) {
      const Tensor row = select(target, 0, i);
      for (int j = 0; j < 4; ++j) outputs.push_back(select(row, 0, j));
    }
    const Formula& formula = cached_formula(
        [](int side, int first_row) { return transformed_rows(side, first_row); }, side, first_row);
    launch_map(kOp, program_for(formula, operands), outputs[0].shape(), operands, outputs);
  }
}

/// [4, 4, C, outputs], dense along the same axis as `filters`, which is [9 * C, outputs].
Tensor transformed_filters(const Tensor& filters) {
  const Tensor taps = reshape(filters, {3, 3, -1, filters.shape()[-1]});
  const bool along_channels = taps.strides()[2] == 1;
  const Tensor source = along_channels ? matrix_transpose(taps) : taps;
  const Tensor u = scratch({4, 4, source.shape()[2], source.shape()[3]}, filters);
  write_transform(u, source);
  return along_channels ? matrix_transpose(u) : u;
}

/// The GEMMs, with their four rows already combined into two by the epilogues:
/// [2, 4, squares, outputs].
Tensor multiply(const Tensor& v, const Tensor& u) {
  const Tensor m = scratch({3, 4, v.shape()[2], u.shape()[3]}, v);
  const Tensor m1 = along(m, 0, {1, 1}), m2 = along(m, 0, {2, 1});
  const std::vector<Operand> terms = {Tensor(), m1, m2};
  const auto multiply_rows = [&](const Steps& rows, const Tensor& target) {
    const auto make = [](int64_t row) {
      const auto [acc, m1, m2] = operands<3>();
      return row == 0 ? acc + m1 + m2 : row == 3 ? m1 - m2 - acc : acc;
    };
    launch_gemm(kOp, program_for(cached_formula(make, rows.first), terms, v.dtype()),
                along(v, 0, rows), along(u, 0, rows), target.shape(), terms, {&target, 1});
  };
  multiply_rows({1, 2}, along(m, 0, {1, 2}));
  multiply_rows({0, 1}, along(m, 0, {0, 1}));
  multiply_rows({3, 1}, m1);
  return along(m, 0, {0, 2});
}

/// Combines the columns of `sums`, [2, 4, images, rows, columns, outputs], into finished results.
void write_squares(const std::vector<Tensor>& outputs, const Tensor& sums, const Tile& tile,
                   const Finish& finish) {
  const auto make = [](const Finish::Key& key, bool is_left) {
    const auto term = [&](int index) { return Expr::operand(key.first_free + index); };
    const Expr a = term(0), b = term(1), c = term(2);
    return key.results(is_left ? a + b + c : a - b - c);
  };
  // An odd size leaves the last squares with one row or column.
  const auto pixels = [&](const Steps& squares, int64_t offset, int64_t axis) {
    const Steps all = {2 * squares.first + offset, squares.count, 2};
    return Steps{all.first, inside(all, outputs[0].shape()[axis]).count, 2};
  };
  for (const int i : {0, 1}) {
    for (const int j : {0, 1}) {
      const Tile corners = {tile.images, pixels(tile.rows, i, 1), pixels(tile.columns, j, 2)};
      const auto part = [&](const Tensor& whole) { return corners.of(whole); };
      const Tensor row = along(along(select(sums, 0, i), 2, {0, corners.rows.count}), 3,
                               {0, corners.columns.count});
      std::vector<Operand> terms = finish.on(part).operands();
      for (const int column : {j, j + 1, j + 2}) terms.emplace_back(select(row, 0, column));
      const std::vector<Tensor> targets = parts_of(outputs, part);
      const Formula& formula = cached_formula(make, finish.key(sums.dtype()), j == 0);
      launch_map(kOp, program_for(formula, terms), targets[0].shape(), terms, targets);
    }
  }
}

Slide squares_of(const Slide& slide) {
  return {slide.size, ceil_div(slide.count, 2), 4, 2, 1, slide.before};
}

}  // namespace

// The transforms cost in proportion to the channels and to the filters, so there must be enough
// channels, and enough squares, to pay for them. Half precision would be rounded between the steps,
// and what pays on a GPU has not been measured. Many cores lose more by passing the transforms to
// one another than they save. It is the machine's count that decides, so that the bits do not
// depend on the thread count.
bool suits_winograd(const Tensor& x, const Shape& filters, const Geometry& geometry) {
  static const bool has_few_cores = std::thread::hardware_concurrency() <= 4;
  const auto is_plain_3 = [](const Slide& slide) {
    return slide.taps == 3 && slide.stride == 1 && slide.dilation == 1 && slide.count >= 6;
  };
  const auto [fewer, more] = std::minmax({filters[1], filters[4]});
  const int64_t squares = x.shape()[0] * (geometry.rows.count / 2) * (geometry.columns.count / 2);
  return x.device().is_cpu() && has_few_cores && x.dtype() == DType::Float32 &&
         geometry.groups == 1 && is_plain_3(geometry.rows) && is_plain_3(geometry.columns) &&
         fewer >= 256 && squares >= std::max<int64_t>(more / 2, 96);
}

bool winograd_into(const std::vector<Tensor>& outputs, const Tensor& x, const Tensor& filters,
                   const Geometry& geometry, const Finish& finish) {
  const Tensor u = transformed_filters(filters);
  const int64_t channels = u.shape()[2], width = u.shape()[3];
  const Geometry squares = {squares_of(geometry.rows), squares_of(geometry.columns)};
  const int64_t bytes = (16 * channels + 12 * width) * itemsize(x.dtype());
  for (const Tile& tile :
       cut_into_tiles(x.shape()[0], squares, scratch_budget(x.device()) / bytes)) {
    const int64_t images = tile.images.count, rows = tile.rows.count, columns = tile.columns.count;
    const Tensor v = scratch({4, 4, images, rows, columns, channels}, x);
    write_transform(v, permute_dims(windows_of(x, squares, tile), {3, 4, 0, 1, 2, 5}));
    const Tensor sums = multiply(reshape(v, {4, 4, -1, channels}), u);
    // The transforms subtract, which makes NaN of an infinity, and can overflow where the plain sum
    // does not. Either leaves its mark in these sums, before an activation can hide it.
    if (!std::isfinite(sum(sums).item())) return false;
    write_squares(outputs, reshape(sums, {2, 4, images, rows, columns, width}), tile, finish);
  }
  return true;
}

}  // namespace tenfuse::windows
