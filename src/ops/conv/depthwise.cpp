// Each tap of a depthwise convolution is a shifted view of the images times a row of weights, so
// the groups lie along the vectors, and no patch is copied.

#include <algorithm>

#include "core/arithmetic.hpp"
#include "ops/conv/routes.hpp"
#include "ops/core/launch.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::windows {
namespace {

/// The sum so far and the three terms of a Finish are tensors, and each tap takes two more.
constexpr int kFinishTensors = 4;
constexpr int64_t kTapsPerKernel = (kMaxInputs - kFinishTensors) / 2;
constexpr int64_t kSumsPerKernel = 9;

/// Channel `index` of each group.
Tensor member(const Tensor& x, int64_t groups, int64_t index) {
  return along(x, -1, {index, groups, x.shape()[-1] / groups});
}

/// [images, rows, columns, groups] for each row tap, column tap and channel of a group.
std::vector<Tensor> taps_of(const Tensor& x, const Geometry& geometry, const Tile& tile) {
  const Tensor windows = windows_of(x, geometry, tile);
  std::vector<Tensor> taps;
  for (int64_t i = 0; i < geometry.rows.taps; ++i) {
    const Tensor row = select(windows, 3, i);
    for (int64_t j = 0; j < geometry.columns.taps; ++j) {
      for (int64_t channel = 0; channel < x.shape()[3] / geometry.groups; ++channel)
        taps.push_back(member(select(row, 3, j), geometry.groups, channel));
    }
  }
  return taps;
}

std::vector<Tile> tiles_of(const Tensor& x, const Geometry& geometry) {
  // A copy of the images grows with the strides, up to the size of the patches.
  const int64_t growth = std::min(geometry.taps(), geometry.rows.stride * geometry.columns.stride);
  const int64_t pixel = x.shape()[3] * (1 + growth) * itemsize(compute_type(x.dtype()));
  return cut_into_tiles(x.shape()[0], geometry, scratch_budget(x.device()) / pixel);
}

const Formula& sum_of_taps(const Finish::Key& finish, int64_t count, bool continues) {
  const auto make = [](const Finish::Key& finish, int64_t count, bool continues) {
    const auto term = [&](int tap) {
      const int first = finish.first_free + 2 * tap;
      return Expr::operand(first) * Expr::operand(first + 1);
    };
    Expr sum = continues ? Expr::operand(0) + term(0) : term(0);
    for (int tap = 1; tap < count; ++tap) sum = sum + term(tap);
    return finish.results(sum);
  };
  return cached_formula(make, finish, count, continues);
}

/// One output of each group. `weights` is [taps, groups].
void add_up_taps(const std::vector<Tensor>& targets, const std::vector<Tensor>& taps,
                 const Tensor& weights, const Finish& finish) {
  const Shape& shape = targets[0].shape();
  const DType dtype = targets[0].dtype();
  const DType wide = compute_type(dtype);
  const int64_t total = std::ssize(taps);
  const int64_t each = ceil_div(total, ceil_div(total, kTapsPerKernel));
  const std::vector<Tensor> partial = {
      dtype == wide || each == total
          ? targets[0]
          : empty(shape, {.dtype = wide, .device = targets[0].device()})};
  for (int64_t first = 0; first < total; first += each) {
    const int64_t count = std::min(each, total - first);
    const bool is_last = first + count == total;
    std::vector<Operand> operands = (is_last ? finish : Finish()).operands(partial[0]);
    for (int64_t tap = first; tap < first + count; ++tap)
      operands.insert(operands.end(), {taps[tap], select(weights, 0, tap)});
    const Formula& formula =
        sum_of_taps(is_last ? finish.key(dtype) : Finish().key(wide), count, first > 0);
    launch_map(kOp, program_for(formula, operands), shape, operands, is_last ? targets : partial);
  }
}

/// Writes the sum over the pixels of `grad * taps[i]` into row `i` of `sums`.
void sum_products(const Tensor& sums, const Tensor& grad, const std::vector<Tensor>& taps) {
  const auto make = [](DType dtype, int64_t count) {
    Results results;
    for (int tap = 1; tap <= count; ++tap)
      results.push_back({Expr::operand(0) * Expr::operand(tap), dtype, ReduceAxis::Rows});
    return results;
  };
  for (int64_t first = 0; first < std::ssize(taps); first += kSumsPerKernel) {
    const int64_t count = std::min(kSumsPerKernel, std::ssize(taps) - first);
    std::vector<Operand> operands = {grad};
    std::vector<Tensor> targets;
    for (int64_t tap = first; tap < first + count; ++tap) {
      operands.emplace_back(taps[tap]);
      targets.push_back(select(sums, 0, tap));
    }
    launch_map(kOp, program_for(cached_formula(make, sums.dtype(), count), operands), grad.shape(),
               operands, targets);
  }
}

}  // namespace

bool is_depthwise(const Shape& filters) {
  const int64_t weights = filters[1] * filters[4];
  return filters[0] > 1 && weights >= 1 && weights <= 4;
}

void depthwise_into(const std::vector<Tensor>& outputs, const Tensor& x, const Tensor& filters,
                    const Geometry& geometry, const Finish& finish) {
  const int64_t groups = geometry.groups;
  const int64_t members = filters.shape()[1];
  const Tensor weights =
      reshape(contiguous(permute_dims(filters, {1, 2, 3, 4, 0})), {members, -1, groups});
  for (const Tile& tile : tiles_of(x, geometry)) {
    const std::vector<Tensor> taps = taps_of(x, geometry, tile);
    for (int64_t index = 0; index < members; ++index) {
      const auto part = [&](const Tensor& whole) { return member(tile.of(whole), groups, index); };
      add_up_taps(parts_of(outputs, part), taps, select(weights, 0, index), finish.on(part));
    }
  }
}

Tensor depthwise_filters(const Tensor& x, const Tensor& grad, const Geometry& geometry,
                         const Shape& shape) {
  const int64_t groups = geometry.groups;
  Tensor total;
  for (const Tile& tile : tiles_of(x, geometry)) {
    const std::vector<Tensor> taps = taps_of(x, geometry, tile);
    const Tensor sums = empty({shape[1], std::ssize(taps), groups},
                              {.dtype = compute_type(x.dtype()), .device = x.device()});
    for (int64_t index = 0; index < shape[1]; ++index)
      sum_products(select(sums, 0, index), contiguous(member(tile.of(grad), groups, index)), taps);
    total = total.defined() ? total + sums : sums;
  }
  return reshape(permute_dims(total, {2, 0, 1}), shape);
}

}  // namespace tenfuse::windows
