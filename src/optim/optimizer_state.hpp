#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "ops/core/replay.hpp"
#include "tenfuse/expr.hpp"
#include "tenfuse/optim.hpp"

namespace tenfuse::optim {

/// AdamW is Adam with decoupled weight decay.
using Options = std::variant<SGDOptions, AdamOptions, RMSpropOptions>;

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
  Variant variant;
  /// The keys of the tensors that it keeps for each parameter. They start as zeros.
  std::vector<const char*> moments;
  /// The numbers that are uploaded for each step, so that a replayed graph sees them change.
  std::function<std::vector<double>(double lr, double weight_decay)> numbers;
  /// What follows from those and from `step`, which counts from 1. Only the device knows the count,
  /// since only it knows which steps were skipped.
  std::vector<Expr> (*coefficients)(const Expr& step, const std::vector<Expr>& numbers);
  /// The numbers that are fixed in a graph: the update's arguments, and what `numbers` holds.
  std::vector<double> settings;
  void (*update)(const Variant&, Terms&);
};

/// Throws InvalidArgument, in the name of `op`, for a setting out of range.
Rule rule_for(const char* op, const Options& options);

// A nested class is exported with its outer one, so the methods are hidden by name.
struct Optimizer::State : std::enable_shared_from_this<State> {
  struct Group {
    Options options;
    Rule rule;
    /// The rate that schedules start from: what `lr` was when the first one came.
    std::optional<double> initial_lr{};

    double& lr() {
      return std::visit([](auto& each) -> double& { return each.lr; }, options);
    }
  };
  /// What is kept for one parameter.
  struct Record {
    size_t group;
    /// Empty while the parameter has always been frozen.
    std::map<std::string_view, Tensor> moments{};
    /// Which of `step_counts` has its count.
    Device counted_on{};
  };
  /// A step in the graph of a host framework.
  struct HostedStep {
    GraphVariable table;
    std::function<std::vector<Scalar>(const State&)> numbers;
    /// What its kernels use.
    std::vector<Tensor> tensors;
  };

  [[gnu::visibility("hidden")]] Group& group_at(int64_t group);
  [[gnu::visibility("hidden")]] void add_group(const Options& options, std::vector<Tensor> added);
  /// Each group's parameters anew. Those that stay keep their state.
  [[gnu::visibility("hidden")]] void regroup(const std::vector<std::vector<Tensor>>& members);
  [[gnu::visibility("hidden")]] void configure(int64_t group, const Options& options);
  /// Tells the graphs of host frameworks of a new learning rate or weight decay.
  [[gnu::visibility("hidden")]] void update_hosted_steps();

  const Rule& rule_of(size_t index) const { return groups[records[index].group].rule; }
  /// The moments that `rule` has for a parameter. They are made if it lacks them, and follow it if
  /// it has been moved or converted.
  [[gnu::visibility("hidden")]] std::vector<Tensor> moments_of(size_t index, const Rule& rule);
  /// The steps that each parameter has taken. Reading them waits for the devices.
  [[gnu::visibility("hidden")]] std::vector<int64_t> steps() const;
  [[gnu::visibility("hidden")]] void set_steps(const std::vector<int64_t>& steps);
  /// For making a parameter's state, which a graph would do again on every replay.
  [[gnu::visibility("hidden")]] void check_not_captured(size_t index) const;

  const char* name = nullptr;
  std::vector<Group> groups;
  std::vector<Tensor> parameters;
  std::vector<Record> records;
  /// On each device that has a parameter: int64, with an element for every parameter.
  std::map<Device, Tensor> step_counts;
  /// Rises with each change that a captured step cannot follow.
  int64_t generation = 0;
  std::vector<HostedStep> hosted_steps;
};

/// Throws InvalidArgument unless `0 <= value < limit`.
void check_setting(const char* op, const char* name, double value, double limit = HUGE_VAL);

}  // namespace tenfuse::optim
