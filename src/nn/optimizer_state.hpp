#pragma once

#include <cmath>
#include <functional>
#include <vector>

#include "expr/compile.hpp"
#include "tenfuse/optim.hpp"

namespace tenfuse::optim {

/// What sets one optimizer apart from another.
struct Rule {
  const char* name;
  /// Tensors of the parameter's shape that it keeps. They start as zeros.
  int moment_count;
  /// The numbers that change from step to step. `step` counts from 1. They reach the kernel as 0-d
  /// tensors, so that a replayed graph sees them change.
  std::function<std::vector<double>(double lr, int64_t step)> coefficients;
  /// The numbers that do not.
  std::vector<Scalar> settings;
  /// The new parameter and moments, for a parameter of the given dtype. Its operands are the
  /// parameter, its gradient, the moments, the coefficients and the settings.
  std::function<const Formula&(DType)> update;
};

struct Optimizer::State {
  State(Rule rule, std::vector<Tensor> parameters, double lr);

  Rule rule;
  std::vector<Tensor> parameters;
  std::vector<std::vector<Tensor>> moments;
  std::vector<int64_t> steps;
  double lr;
};

/// Throws InvalidArgument unless `0 <= value < limit`.
void check_setting(const char* optimizer, const char* name, double value, double limit = HUGE_VAL);

}  // namespace tenfuse::optim
