#include "support/formula.hpp"

#include <algorithm>
#include <cmath>

#include "support/formats.hpp"
#include "tenfuse/autograd.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/reduce.hpp"

namespace tenfuse::test {
namespace {

struct Differences {
  double step;
  /// Their own relative error.
  double accuracy;
};

constexpr Differences kFirstOrder = {1e-6, 1e-7};
constexpr Differences kSecondOrder = {1e-4, 1e-5};

Arrays hosts(const Tensors& tensors) {
  Arrays arrays;
  for (const Tensor& tensor : tensors) arrays.push_back(host(tensor));
  return arrays;
}

/// A backward pass stores a few intermediate results in the dtype, and takes many float32 steps.
double relative_tolerance(const Tensors& inputs, const Tensor& output) {
  DType dtype = output.dtype();
  for (const Tensor& input : inputs) dtype = reference::coarser(dtype, input.dtype());
  return reference::epsilon(dtype) * (itemsize(dtype) < 4 ? 2 : 64);
}

/// The gradient of `sum(weights * function)` for input `which`. An element's bound is relative to
/// the norm of the terms that add up to it, and to the typical such norm.
Array differentiate(const Formula::OnArrays& function, Arrays inputs, size_t which,
                    const Array& weights, double step, double tolerance) {
  Array gradient(inputs[which].shape, DType::Float64);
  double typical = 0;
  for (int64_t i = 0; i < gradient.size(); ++i) {
    double& value = inputs[which].values[i];
    const double original = value;
    value = original + step;
    const Array above = function(inputs);
    value = original - step;
    const Array below = function(inputs);
    value = original;
    double squares = 0;
    for (int64_t j = 0; j < weights.size(); ++j) {
      const double term = weights.values[j] * (above.values[j] - below.values[j]) / (2 * step);
      gradient.values[i] += term;
      squares += term * term;
    }
    gradient.errors[i] = std::sqrt(squares) + std::abs(gradient.values[i]);
    typical += squares / static_cast<double>(gradient.size());
  }
  for (double& error : gradient.errors) error = tolerance * (error + std::sqrt(typical) + 0.1);
  return gradient;
}

AssertionResult compare_gradients(const Formula& formula, const Tensors& inputs, const Tensor& y,
                                  Differences differences) {
  const Tensor weights = Inputs(y.dtype(), y.device(), 7).normal(y.shape());
  y.backward(weights);
  const double tolerance = std::max(relative_tolerance(inputs, y), differences.accuracy);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].requires_grad()) continue;
    const Tensor actual = inputs[i].grad();
    AssertionResult result =
        matches(actual, differentiate(formula.on_arrays, hosts(inputs), i, host(weights),
                                      differences.step, tolerance));
    if (!result) return result << "\nin the gradient of input " << i;
    if (actual.dtype() != inputs[i].dtype()) {
      return testing::AssertionFailure() << "gradient " << i << " is " << actual.dtype();
    }
  }
  return testing::AssertionSuccess();
}

Arrays moved(Arrays inputs, const Arrays& directions, double step) {
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = inputs[i] + step * directions[i];
  return inputs;
}

}  // namespace

Tensors leaves(const Tensors& inputs) {
  Tensors result;
  for (const Tensor& input : inputs) {
    result.push_back(input.detach().set_requires_grad(is_floating(input.dtype())));
  }
  return result;
}

AssertionResult values_match(const Formula& formula, const Tensors& inputs) {
  return matches(formula.on_tensors(inputs), formula.on_arrays(hosts(inputs)));
}

AssertionResult gradients_match(const Formula& formula, const Tensors& inputs) {
  const Tensors tracked = leaves(inputs);
  const Tensor y = formula.on_tensors(tracked);
  AssertionResult result = matches(y, formula.on_arrays(hosts(inputs)));
  if (!result) return result << "\nin the forward pass";
  return compare_gradients(formula, tracked, y, kFirstOrder);
}

AssertionResult second_derivatives_match(const Formula& formula, const Tensors& inputs) {
  const Tensors tracked = leaves(inputs);
  const Tensor y = formula.on_tensors(tracked);
  Inputs random(y.dtype(), y.device(), 11);
  const Tensor weights = random.normal(y.shape());
  Tensors directions;
  for (const Tensor& input : inputs) directions.push_back(random.normal(input.shape()));

  // Squaring makes every input's second derivative depend on the graph, a linear op's too.
  const Tensors gradients = grad(y * y, tracked, weights, true);
  Tensor along = sum(gradients[0] * directions[0]);
  for (size_t i = 1; i < inputs.size(); ++i) along = along + sum(gradients[i] * directions[i]);

  const auto difference = [&, weights = host(weights),
                           directions = hosts(directions)](const Arrays& at) {
    const Array above = formula.on_arrays(moved(at, directions, kSecondOrder.step));
    const Array below = formula.on_arrays(moved(at, directions, -kSecondOrder.step));
    const Array terms = weights * (above * above - below * below) / (2 * kSecondOrder.step);
    return sum(reshape(terms, {terms.size()}), {0});
  };
  return compare_gradients({nullptr, difference}, tracked, along, kSecondOrder);
}

}  // namespace tenfuse::test
