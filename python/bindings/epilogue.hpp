#pragma once

#include <span>
#include <string>
#include <vector>

#include "tenfuse/expr.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::python {

/// A function that Python has traced, and what it captured.
struct Traced {
  std::string text;
  std::vector<Scalar> numbers;
  std::vector<Tensor> tensors{};

  /// Takes the steps again, for a function with one result.
  Expr operator()(std::span<const Expr> parameters) const;
};

}  // namespace tenfuse::python
