#include "ops/nn/rotary.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "core/layout.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/sum_to.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

constexpr const char* kRotary = "rotary_embedding";

struct Rotation {
  int64_t features;
  bool interleaved;
  /// Whether the tables have an entry for each feature, and not for each pair.
  bool is_wide;
  /// Whether it turns by the opposite angles, as the gradient does.
  bool back = false;

  /// The first and the second member of each pair.
  std::array<Tensor, 2> pairs(const Tensor& x) const {
    if (interleaved) return {slice(x, -1, 0, features, 2), slice(x, -1, 1, features, 2)};
    return {slice(x, -1, 0, features / 2), slice(x, -1, features / 2, features)};
  }
  /// The inverse of `pairs`.
  Tensor joined(const Tensor& a, const Tensor& b) const {
    return flatten(stack({a, b}, interleaved ? -1 : -2), -2);
  }
  Rotation inverse() const { return {features, interleaved, is_wide, !back}; }
};

Rotation checked(const Tensor& x, const Tensor& cos, const Tensor& sin,
                 const RotaryOptions& options) {
  const bool is_wide = x.defined() && cos.defined() && x.ndim() > 0 && cos.ndim() > 0 &&
                       cos.shape()[-1] == options.rotary_dim.value_or(x.shape()[-1]);
  if (is_wide && sin.defined()) check_same_shape(kRotary, "sin", sin, cos.shape());
  const auto of_pairs = [&](const Tensor& table) {
    return is_wide && table.defined() ? slice(table.detach(), -1, 0, cos.shape()[-1] / 2) : table;
  };
  return {turning_features(kRotary, "x", x, of_pairs(cos), of_pairs(sin), options),
          options.interleaved, is_wide};
}

/// A dense tensor like `x` whose features are last in memory, and whose other axes are in the order
/// of `strides`. Heads that are a view of a projection then go back into one with no copy.
Tensor empty_in_order(const Tensor& x, const Strides& strides) {
  Shape order = Shape::filled(x.ndim(), 0);
  std::iota(order.begin(), order.end(), 0);
  if (std::ranges::count(strides, 0) == 0) {
    std::stable_sort(order.begin(), order.end() - 1, [&](int64_t a, int64_t b) {
      return std::abs(strides[a]) > std::abs(strides[b]);
    });
  }
  Shape shape = order, places = order;
  for (int64_t place = 0; place < order.size(); ++place) {
    shape[place] = x.shape()[order[place]];
    places[order[place]] = place;
  }
  return permute_dims(empty(shape, {x.dtype(), x.device()}), places);
}

Tensor turned(const Tensor& x, const Tensor& cos, const Tensor& sin, Rotation rotation,
              const Strides& layout) {
  const auto guard = no_grad();
  const Tensor y = empty_in_order(x, layout);
  const auto [a, b] = rotation.pairs(x);
  std::vector<Operand> inputs = {a, b, cos, sin};
  if (rotation.is_wide) {
    const auto [cos_a, cos_b] = rotation.pairs(cos);
    const auto [sin_a, sin_b] = rotation.pairs(sin);
    inputs = {a, b, cos_a, rotation.back ? sin_b : sin_a, cos_b, rotation.back ? sin_a : sin_b};
  }
  launch_map(kRotary, program_for(turning(x.dtype(), rotation.back, rotation.is_wide), inputs),
             a.shape(), inputs, rotation.pairs(y));
  if (rotation.features < x.shape()[-1])
    assign(slice(y, -1, rotation.features, {}), slice(x, -1, rotation.features, {}));
  return y.detach();
}

std::array<Tensor, 2> angle_gradients(const Tensor& grad, const Tensor& x, const Tensor& cos,
                                      const Tensor& sin, Rotation rotation) {
  if (!x.defined()) return {};
  const auto make = [](DType dtype, bool back, bool is_wide) {
    const auto [a, b, d_a, d_b] = operands<4>();
    const Expr of_a = back ? d_a * b : -(d_a * b);
    const Expr of_b = back ? -(d_b * a) : d_b * a;
    if (!is_wide) return Results{{d_a * a + d_b * b, dtype}, {of_a + of_b, dtype}};
    return Results{{d_a * a, dtype},
                   {d_b * b, dtype},
                   {back ? of_b : of_a, dtype},
                   {back ? of_a : of_b, dtype}};
  };
  const auto [a, b] = rotation.pairs(x);
  const auto [d_a, d_b] = rotation.pairs(grad);
  std::vector<Tensor> terms = apply_map(
      kRotary, cached_formula(make, compute_type(x.dtype()), rotation.back, rotation.is_wide),
      {a, b, d_a, d_b});
  if (rotation.is_wide)
    terms = {rotation.joined(terms[0], terms[1]), rotation.joined(terms[2], terms[3])};
  return {sum_to(terms[0], cos.shape()).astype(cos.dtype()),
          sum_to(terms[1], sin.shape()).astype(sin.dtype())};
}

Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, Rotation rotation,
              const Strides& layout) {
  const auto gradient = [rotation, strides = x.strides()](const Backward& backward) {
    const Tensor &grad = backward.grad(), &cos = backward.saved[1], &sin = backward.saved[2];
    const auto [d_cos, d_sin] = angle_gradients(grad, backward.saved[0], cos, sin, rotation);
    return Gradients{
        backward.wants[0] ? rotate(grad, cos, sin, rotation.inverse(), strides) : Tensor(), d_cos,
        d_sin};
  };
  return autograd::record(kRotary, turned(x, cos, sin, rotation, layout), {x, cos, sin},
                          {autograd::any_tracked({cos, sin}) ? x : Tensor(), cos, sin}, gradient);
}

}  // namespace

int64_t turning_features(const char* op, const char* name, const Tensor& x, const Tensor& cos,
                         const Tensor& sin, const RotaryOptions& options) {
  for (const Tensor* each : {&x, &cos, &sin}) check_floating(op, *each);
  common_device(op, {x, cos, sin});
  if (x.ndim() < 2) fail<ShapeMismatch>(op, name, " is ", x.shape(), "; it must be [..., L, D]");
  const int64_t features = options.rotary_dim.value_or(x.shape()[-1]);
  if (features < 0 || features > x.shape()[-1] || features % 2 != 0) {
    fail<InvalidArgument>(op, features, " features are to turn, and ", name, " is ", x.shape(),
                          "; rotary_dim must be even, and at most ", x.shape()[-1]);
  }
  Shape angles = x.shape();
  angles[-1] = features / 2;
  const bool has_rank = cos.ndim() == 2 || cos.ndim() == x.ndim();
  if (!has_rank || cos.shape()[-2] != angles[-2] || cos.shape()[-1] != angles[-1] ||
      !broadcasts_to(cos.shape(), angles)) {
    fail<ShapeMismatch>(op, "cos is ", cos.shape(), ", and ", name, " is ", x.shape(),
                        "; cos must be [", angles[-2], ", ", angles[-1], "], or ", angles,
                        " with 1 for any size before those two");
  }
  check_same_shape(op, "sin", sin, cos.shape());
  return features;
}

const Formula& turning(DType dtype, bool back, bool is_wide) {
  const auto make = [](DType dtype, bool back, bool is_wide) {
    const auto [a, b, cos, sin, own_cos, own_sin] = operands<6>();
    const auto directed = [back](const Expr& x) { return back ? -x : x; };
    return Results{{a * cos - b * directed(sin), dtype},
                   {b * (is_wide ? own_cos : cos) + a * directed(is_wide ? own_sin : sin), dtype}};
  };
  return cached_formula(make, dtype, back, is_wide);
}

Tensor rotary_embedding(const Tensor& x, const Tensor& cos, const Tensor& sin,
                        const RotaryOptions& options) {
  const Rotation rotation = checked(x, cos, sin, options);
  return rotate(x, cos, sin, rotation, x.strides());
}

steps::RotaryGradients steps::rotary_backward(const Tensor& grad, const Tensor& x,
                                              const Tensor& cos, const Tensor& sin,
                                              const RotaryOptions& options,
                                              const Strides& strides) {
  const Rotation rotation = checked(grad, cos, sin, options);
  if (x.defined()) check_alike(kRotary, "x", x, grad);
  if (strides.size() != grad.ndim())
    fail<ShapeMismatch>(kRotary, "grad is ", grad.shape(), ", and the strides are ", strides);
  const auto [d_cos, d_sin] = angle_gradients(grad, x, cos, sin, rotation);
  return {rotate(grad, cos, sin, rotation.inverse(), strides), d_cos, d_sin};
}

}  // namespace tenfuse
