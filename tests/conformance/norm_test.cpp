#include "tenfuse/ops/norm.hpp"

#include <cmath>

#include "conformance/device_test.hpp"
#include "tenfuse/dtype_info.hpp"

namespace tenfuse::test {
namespace {

constexpr double kEps = 1e-5;

/// The result, and the gradients of the input, the weight and the bias.
std::vector<Array> expected_norm(const Array& x, const Array& weight, const Array& bias,
                                 const Array& grad, bool centered) {
  const auto centre = [&](const Array& values) {
    return centered ? values - mean(values, {1}, true) : values;
  };
  const Array offset = centre(x);
  const Array scale = 1 / sqrt(mean(offset * offset, {1}, true) + kEps);
  const Array u = offset * scale, g = grad * weight;
  return {u * weight + bias, scale * (centre(g) - u * mean(g * u, {1}, true)), sum(grad * u, {0}),
          sum(grad, {0})};
}

/// Forward is one kernel, and backward one for the input and one for the parameters.
void expect_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& g,
                 bool centered) {
  SCOPED_TRACE(testing::Message() << x.shape() << (centered ? " layer_norm" : " rms_norm"));
  const auto norm = [&] {
    const Shape shape = {x.shape()[1]};
    return centered ? layer_norm(x, shape, weight, bias, kEps) : rms_norm(x, shape, weight, kEps);
  };
  const std::vector<Array> expected =
      expected_norm(host(x), weight.defined() ? host(weight) : 1, bias.defined() ? host(bias) : 0,
                    host(g), centered);
  std::vector<Tensor> inputs, gradients;
  std::vector<Array> wanted;
  for (const Tensor* input : {&x, &weight, &bias}) {
    if (!input->defined()) continue;
    inputs.push_back(input->set_requires_grad());
    wanted.push_back(expected[input == &x ? 1 : input == &weight ? 2 : 3]);
  }
  Tensor y;
  EXPECT_EQ(launches([&] { y = norm(); }), 1);
  EXPECT_TRUE(matches(y, expected[0]));
  // A backend may make the parameters' gradients in the same pass.
  EXPECT_LE(launches([&] { gradients = grad(y, inputs, g); }), inputs.size() > 1 ? 2 : 1);
  for (size_t i = 0; i < inputs.size(); ++i) EXPECT_TRUE(matches(gradients[i], wanted[i])) << i;
  const auto guard = no_grad();
  EXPECT_TRUE(same_bits(norm(), y));
}

void expect_norms(Inputs& inputs, const std::vector<Shape>& shapes, Layout layout = Layout::Dense) {
  const Draw vector = {.layout = layout == Layout::Transposed ? Layout::Dense : layout};
  for (const Shape& shape : shapes) {
    for (const bool centered : {true, false}) {
      const Tensor x = inputs.normal(shape, {.layout = layout, .scale = 3});
      const Tensor weight = inputs.normal({shape[1]}, vector);
      const Tensor bias = centered ? inputs.normal({shape[1]}, vector) : Tensor();
      expect_norm(x, weight, bias, inputs.normal(shape, {.layout = layout}), centered);
    }
  }
}

CONFORMANCE_SUITE(Norm, cases(floats()));

TEST_P(Norm, IsRightOnShortRows) { expect_norms(*this, {{5, 1}, {131, 3}, {19, 16}, {9, 33}}); }

TEST_P(Norm, IsRightOnMiddlingRows) { expect_norms(*this, {{9, 128}, {23, 768}, {3, 1031}}); }

TEST_P(Norm, IsRightOnLongRows) { expect_norms(*this, {{2, 4096}, {1, 20011}}); }

TEST_P(Norm, TakesAnyOfItsParametersOrNone) {
  const Shape shape = {5, 40};
  expect_norm(normal(shape), {}, {}, normal(shape), true);
  expect_norm(normal(shape), {}, {}, normal(shape), false);
  expect_norm(normal(shape), normal({40}), {}, normal(shape), true);
  expect_norm(normal(shape), {}, normal({40}), normal(shape), true);
}

TEST_P(Norm, KeepsASmallVarianceBesideALargeMean) {
  // Each dtype holds these exactly, but not their squares.
  const double mean = dtype() == DType::Float64 ? 1e12 : dtype() == DType::Float32 ? 1e5 : 200;
  for (const int64_t size : {6, 768, 5000}) {
    std::vector<double> values(size), signs(size);
    for (int64_t i = 0; i < size; ++i) {
      signs[i] = i < size / 2 ? -1 : 1;
      values[i] = mean + signs[i];
    }
    EXPECT_TRUE(has_values(layer_norm(tensor(values), {size}), signs, 0.02)) << size;
  }
}

TEST_P(Norm, TellsNeighbouringNumbersApart) {
  // The mean falls between the two, so the dtype cannot hold it.
  const double low = 1 / finfo(dtype()).eps;
  for (const int64_t size : {2, 256, 5000, 70001}) {
    std::vector<double> steps(size);
    for (int64_t i = 0; i < size; ++i) steps[i] = i % 3 == 1;
    const Tensor offsets = tensor({1, size}, steps), g = normal({1, size});
    const Tensor x = (offsets + low).set_requires_grad();
    const Tensor weight = ones({size}, on()).set_requires_grad();
    const std::vector<Array> expected = expected_norm(host(offsets), 1, 0, host(g), true);
    const Tensor y = layer_norm(x, {size}, weight, {}, kEps);
    EXPECT_TRUE(matches(y, expected[0])) << size;
    // Of two elements, the input's gradient is nearly all cancellation.
    if (size == 2) continue;
    const std::vector<Tensor> gradients = grad(y, {x, weight}, g);
    EXPECT_TRUE(matches(gradients[0], expected[1])) << size;
    EXPECT_TRUE(matches(gradients[1], expected[2])) << size;
  }
}

TEST_P(Norm, GivesTheBiasForAConstantRow) {
  const Tensor bias = normal({48});
  EXPECT_TRUE(matches(layer_norm(full({48}, 3, on()), {48}, {}, bias), host(bias)));
  EXPECT_TRUE(equals(rms_norm(zeros({48}, on()), {48}), Array({48}, dtype())));
}

TEST_P(Norm, ANanOrAnInfinitySpoilsItsRowAlone) {
  Array values = host(normal({3, 70}));
  values.values[5] = kNaN;
  values.values[209] = kInf;
  const Array y = host(layer_norm(place(values, dtype(), device()), {70}));
  for (int64_t i = 0; i < y.size(); ++i) EXPECT_EQ(std::isnan(y.values[i]), i / 70 != 1) << i;
}

TEST_P(Norm, GivesZeroGradientsForNoRows) {
  const Tensor weight = normal({8}).set_requires_grad();
  const Tensor y = layer_norm(empty({0, 8}, on()), {8}, weight);
  EXPECT_EQ(y.shape(), Shape({0, 8}));
  EXPECT_TRUE(equals(grad(y, {weight}, y.detach())[0], Array({8}, dtype())));
}

CONFORMANCE_SUITE(NormLayout, cases({DType::Float32, DType::BFloat16}, kLayouts));

TEST_P(NormLayout, IsAsForContiguous) {
  expect_norms(*this, {{7, 10}, {5, 264}}, variant<Layout>());
}

}  // namespace
}  // namespace tenfuse::test
