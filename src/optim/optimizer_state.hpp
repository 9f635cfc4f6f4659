#pragma once

#include <cmath>
#include <functional>
#include <optional>
#include <vector>

#include "tenfuse/expr.hpp"
#include "tenfuse/optim.hpp"

namespace tenfuse::optim {

/// The options that change an update's formula, and not only its numbers.
struct Variant {
  bool maximize = false;
  /// Whether the weight decay is added to the gradient.
  bool decays = false;
  bool momentum = false;
  bool nesterov = false;
  bool amsgrad = false;
  bool centered = false;

  bool operator==(const Variant&) const = default;
};

/// One element of what an update reads. It replaces `parameter` and `moments` by their new values.
struct Terms {
  Expr parameter;
  /// The gradient, with its sign and weight decay.
  Expr slope;
  std::vector<Expr> moments{};
  std::vector<Expr> coefficients{};
  std::vector<Expr> settings{};
};

/// What sets one optimizer, with its options, apart from another.
struct Rule {
  const char* name;
  Variant variant;
  double weight_decay;
  /// The keys of the tensors that it keeps for each parameter. They start as zeros.
  std::vector<const char*> moments;
  /// The numbers that change from step to step. `step` counts from 1. They reach the kernel as 0-d
  /// tensors, so that a replayed graph sees them change.
  std::function<std::vector<double>(double lr, int64_t step)> coefficients;
  /// The numbers that do not.
  std::vector<Scalar> settings;
  void (*update)(const Variant&, Terms&);
};

// A nested class is exported with its outer one, so the methods are hidden by name.
struct Optimizer::State : std::enable_shared_from_this<State> {
  struct Group {
    Rule rule;
    double lr;
    /// The rate that schedules start from: what `lr` was when the first one came.
    std::optional<double> initial_lr{};
  };
  /// What is kept for one parameter.
  struct Record {
    size_t group;
    int64_t steps = 0;
    /// Empty while the parameter has always been frozen.
    std::vector<Tensor> moments{};
  };

  [[gnu::visibility("hidden")]] void add_group(Rule rule, std::vector<Tensor> added, double lr);
  const Rule& rule_of(size_t index) const { return groups[records[index].group].rule; }
  /// The moments of a parameter. They are made if it has none, and follow it if it has been moved
  /// or converted.
  [[gnu::visibility("hidden")]] const std::vector<Tensor>& moments_of(size_t index);

  std::vector<Group> groups;
  std::vector<Tensor> parameters;
  std::vector<Record> records;
};

/// Throws InvalidArgument unless `0 <= value < limit`.
void check_setting(const char* op, const char* name, double value, double limit = HUGE_VAL);

}  // namespace tenfuse::optim
