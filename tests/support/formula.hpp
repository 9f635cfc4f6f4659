#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "support/assertions.hpp"

namespace tenfuse::test {

using Tensors = std::vector<Tensor>;
using Arrays = std::vector<Array>;

/// One function of a list of inputs, as the library computes it and as the reference does.
struct Formula {
  using OnTensors = std::function<Tensor(const Tensors&)>;
  using OnArrays = std::function<Array(const Arrays&)>;

  Formula(OnTensors on_tensors, OnArrays on_arrays)
      : on_tensors(std::move(on_tensors)), on_arrays(std::move(on_arrays)) {}
  /// From a lambda that takes `const auto&`.
  template <class Generic>
  requires std::is_invocable_v<Generic, const Arrays&> Formula(const Generic& generic)
      : on_tensors(generic), on_arrays(generic) {}

  OnTensors on_tensors;
  OnArrays on_arrays;
};

/// The same memory as new leaves, of which the floating ones require a gradient.
Tensors leaves(const Tensors& inputs);

AssertionResult values_match(const Formula& formula, const Tensors& inputs);
/// The values match, and each floating input's gradient matches the reference's central
/// differences. Those take two evaluations per element, so keep the inputs small.
AssertionResult gradients_match(const Formula& formula, const Tensors& inputs);
/// The gradient of the gradient along a random direction matches differences of differences.
AssertionResult second_derivatives_match(const Formula& formula, const Tensors& inputs);

}  // namespace tenfuse::test
