#include "support/line_kernels.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tenfuse/backend.hpp"

namespace tenfuse::test {
namespace {

constexpr double kEps = 1e-5;

/// `count` draws from `choices`.
std::vector<double> draw_from(Inputs& inputs, int64_t count, const std::vector<double>& choices) {
  std::vector<double> values(count);
  for (double& value : values) value = choices[inputs.below(std::ssize(choices))];
  return values;
}

Tensor output_beside(const Tensor& input, const Shape& shape, DType dtype) {
  return place(Array(shape, std::vector<double>(shape.numel(), -7)), dtype, input.device());
}

Array sorted_positions(const Array& x, int64_t count, bool descending) {
  const int64_t extent = x.shape[1];
  const int64_t inner = x.shape[2];
  Array result({x.shape[0], count, inner}, DType::Int64);
  std::vector<int64_t> order(extent);
  for (int64_t line = 0; line < x.shape[0] * inner; ++line) {
    const double* values = &x.values[line / inner * extent * inner + line % inner];
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t first, int64_t second) {
      const double a = values[(descending ? second : first) * inner];
      const double b = values[(descending ? first : second) * inner];
      return a < b || (std::isnan(b) && !std::isnan(a));
    });
    for (int64_t j = 0; j < count; ++j) {
      result.values[(line / inner * count + j) * inner + line % inner] =
          static_cast<double>(order[j]);
    }
  }
  return result;
}

}  // namespace

View view_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.storage().get(), tensor.byte_offset(), tensor.dtype(), tensor.shape(),
          tensor.strides()};
}

AssertionResult norms_match(Inputs& inputs, const Shape& shape, Layout layout) {
  const Tensor x = inputs.normal(shape, {.layout = layout, .scale = 3});
  const Tensor grad = inputs.normal(shape);
  const Tensor weight = inputs.normal({shape[1]});
  Backend& backend = backend_for(x.device());
  for (const bool centered : {true, false}) {
    const Tensor bias = centered ? inputs.normal({shape[1]}) : Tensor();
    const Tensor y = output_beside(x, shape, x.dtype());
    const Tensor d_x = output_beside(x, shape, x.dtype());
    const Tensor statistics = output_beside(x, {shape[0], 3}, compute_type(x.dtype()));
    backend.norm({view_of(x), view_of(weight), view_of(bias), view_of(y), view_of(statistics), kEps,
                  centered});
    backend.norm_backward(
        {view_of(grad), view_of(x), view_of(weight), view_of(statistics), view_of(d_x), centered});

    const auto center = [&](const Array& a) { return centered ? a - mean(a, {1}, true) : a; };
    const Array offset = center(host(x));
    const Array scale = 1 / sqrt(mean(offset * offset, {1}, true) + kEps);
    const Array unit = offset * scale;
    const Array g = host(grad) * host(weight);
    AssertionResult result = matches(y, unit * host(weight) + (centered ? host(bias) : 0));
    if (result) result = matches(d_x, scale * (center(g) - unit * mean(g * unit, {1}, true)));
    if (!result) return result << " for " << shape << (centered ? ", centered" : "");
  }
  return testing::AssertionSuccess();
}

AssertionResult scans_match(Inputs& inputs, const Shape& shape, Layout layout) {
  for (const bool product : {false, true}) {
    const std::vector<double> choices =
        product ? std::vector{-1.0, 1.0} : std::vector{-3.0, 1.0, 4.0};
    const Tensor x =
        inputs.tensor(shape, draw_from(inputs, shape.numel(), choices), {.layout = layout});
    const Tensor y = output_beside(x, shape, x.dtype());
    backend_for(x.device()).scan({view_of(x), view_of(y), product});

    Array expected = host(x);
    for (int64_t i = 0; i < expected.size(); ++i) {
      if (i / shape[2] % shape[1] == 0) continue;
      const double before = expected.values[i - shape[2]];
      expected.values[i] = product ? before * expected.values[i] : before + expected.values[i];
    }
    if (AssertionResult result = equals(y, expected); !result) return result << " for " << shape;
  }
  return testing::AssertionSuccess();
}

AssertionResult sorts_match(Inputs& inputs, const Shape& shape, Layout layout) {
  const Tensor sample = inputs.normal({shape[1] / 2 + 1}, {.scale = 1000});
  std::vector<double> choices = host(sample).values;
  if (is_floating(sample.dtype()))
    choices.insert(choices.end(), {kNaN, -kNaN, kInf, -kInf, 0.0, -0.0});
  const Tensor x =
      inputs.tensor(shape, draw_from(inputs, shape.numel(), choices), {.layout = layout});
  for (const bool descending : {false, true}) {
    const int64_t count = descending ? shape[1] / 3 + 1 : shape[1];
    const Tensor indices = output_beside(x, {shape[0], count, shape[2]}, DType::Int64);
    backend_for(x.device()).argsort({view_of(x), view_of(indices), descending});
    AssertionResult result = equals(indices, sorted_positions(host(x), count, descending));
    if (!result) return result << " for " << shape << (descending ? ", descending" : "");
  }
  return testing::AssertionSuccess();
}

}  // namespace tenfuse::test
