#include <map>
#include <set>

#include "ops/core/apply_map.hpp"
#include "ops/core/copy.hpp"
#include "ops/core/replay.hpp"
#include "optim/optimizer_state.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::optim {
namespace {

using State = Optimizer::State;

/// All that an update's formula depends on.
struct Form {
  decltype(Rule::update) update;
  Variant variant;
  DType dtype;
  size_t moments;
  size_t coefficients;
  size_t settings;
  bool conditional;

  bool operator==(const Form&) const = default;
};

/// The new parameter and moments. The operands are the parameter, its gradient, the weight decay,
/// the moments, the coefficients, the settings and the condition.
Results results_of(const Form& form) {
  const auto [parameter, grad, weight_decay] = operands<3>();
  int next = 3;
  const auto take = [&next](size_t count) {
    std::vector<Expr> taken;
    while (taken.size() < count) taken.push_back(Expr::operand(next++));
    return taken;
  };
  const Expr signed_grad = form.variant.maximize ? -grad : grad;
  const Terms before{parameter,
                     form.variant.decays ? signed_grad + weight_decay * parameter : signed_grad,
                     take(form.moments), take(form.coefficients), take(form.settings)};
  Terms after = before;
  form.update(form.variant, after);
  const auto chosen = [&](const Expr& fresh, const Expr& old) {
    return form.conditional ? where(Expr::operand(next), fresh, old) : fresh;
  };
  Results results = {{chosen(after.parameter, before.parameter), form.dtype}};
  for (size_t i = 0; i < form.moments; ++i)
    results.push_back({chosen(after.moments[i], before.moments[i]), compute_type(form.dtype)});
  return results;
}

/// The coefficients of the next step for each of these parameters in turn, in one upload.
Tensor next_coefficients(State& state, const std::vector<size_t>& batch) {
  const Tensor& first = state.parameters[batch[0]];
  const int64_t each = std::ssize(state.rule_of(batch[0]).coefficients(0, 1));
  const auto next = [state = state.shared_from_this(), batch] {
    std::vector<Scalar> numbers;
    for (const size_t index : batch) {
      State::Record& record = state->records[index];
      const State::Group& group = state->groups[record.group];
      for (const double value : group.rule.coefficients(group.lr, ++record.steps))
        numbers.emplace_back(value);
    }
    return numbers;
  };
  return reshape(
      step_values(first.device(), compute_type(first.dtype()), std::ssize(batch) * each, next),
      {-1, each});
}

void update(State& state, size_t index, const Tensor& coefficients, const Tensor& condition) {
  const Tensor& parameter = state.parameters[index];
  const Rule& rule = state.rule_of(index);
  std::vector<Tensor> targets = {parameter};
  std::vector<Operand> operands = {parameter, parameter.grad(), rule.weight_decay};
  for (const Tensor& moment : state.moments_of(index)) {
    targets.push_back(moment);
    operands.emplace_back(moment);
  }
  for (int64_t i = 0; i < coefficients.size(); ++i)
    operands.emplace_back(select(coefficients, 0, i));
  operands.insert(operands.end(), rule.settings.begin(), rule.settings.end());
  if (condition.defined()) operands.emplace_back(condition);
  const Form form{.update = rule.update,
                  .variant = rule.variant,
                  .dtype = parameter.dtype(),
                  .moments = rule.moments.size(),
                  .coefficients = static_cast<size_t>(coefficients.size()),
                  .settings = rule.settings.size(),
                  .conditional = condition.defined()};
  const auto make = [](const Form& key) { return results_of(key); };
  write_map(rule.name, cached_formula(make, form), operands, targets);
}

void take_step(State& state, const Tensor& condition) {
  std::map<std::pair<Device, DType>, std::vector<size_t>> batches;
  for (size_t i = 0; i < state.parameters.size(); ++i) {
    const Tensor& parameter = state.parameters[i];
    if (parameter.grad().defined())
      batches[{parameter.device(), compute_type(parameter.dtype())}].push_back(i);
  }
  for (const auto& [kind, batch] : batches) {
    const Tensor coefficients = next_coefficients(state, batch);
    const Tensor local = condition.defined() ? condition.to(kind.first) : condition;
    for (int64_t i = 0; i < std::ssize(batch); ++i)
      update(state, batch[i], select(coefficients, 0, i), local);
  }
}

State::Group& group_at(State& state, int64_t group) {
  if (group < 0 || group >= std::ssize(state.groups)) {
    fail<IndexOutOfRange>(state.groups[0].rule.name, "there is no group ", group, "; use 0 to ",
                          state.groups.size() - 1);
  }
  return state.groups[group];
}

}  // namespace

void check_setting(const char* op, const char* name, double value, double limit) {
  if (!(value >= 0 && value < limit)) {
    fail<InvalidArgument>(op, name, " is ", value, "; it must be in [0, ", limit, ")");
  }
}

void State::add_group(Rule rule, std::vector<Tensor> added, double lr) {
  check_setting(rule.name, "lr", lr);
  std::set<const detail::TensorState*> seen;
  for (const Tensor& parameter : parameters) seen.insert(&parameter.state());
  for (const Tensor& parameter : added) {
    if (!parameter.defined() || !is_floating(parameter.dtype()) || !parameter.is_leaf()) {
      fail<InvalidArgument>(rule.name, "parameter ", seen.size(), " is not a floating-point leaf");
    }
    if (!seen.insert(&parameter.state()).second) {
      fail<InvalidArgument>(rule.name, "parameter ", seen.size(), " is listed twice");
    }
    if (parameter.requires_grad()) check_writable_tensor(rule.name, parameter);
  }
  if (seen.empty()) fail<InvalidArgument>(rule.name, "the list of parameters is empty");
  groups.push_back({std::move(rule), lr});
  for (Tensor& parameter : added) {
    records.push_back({.group = groups.size() - 1});
    parameters.push_back(std::move(parameter));
    if (parameters.back().requires_grad()) moments_of(parameters.size() - 1);
  }
}

const std::vector<Tensor>& State::moments_of(size_t index) {
  const Rule& rule = rule_of(index);
  const Device device = parameters[index].device();
  const DType dtype = compute_type(parameters[index].dtype());
  std::vector<Tensor>& moments = records[index].moments;
  const bool fit = !moments.empty() && moments[0].device() == device && moments[0].dtype() == dtype;
  if (fit || rule.moments.empty()) return moments;
  // A graph would make them anew on every replay.
  if (is_capturing()) {
    fail<InvalidArgument>(rule.name, "parameter ", index,
                          " has been unfrozen or moved; take one step before the capture");
  }
  std::vector<Tensor> fitting;
  fitting.reserve(rule.moments.size());
  for (size_t i = 0; i < rule.moments.size(); ++i) {
    fitting.push_back(moments.empty() ? zeros(parameters[index].shape(), {dtype, device})
                                      : moved_for(moments[i], device, dtype).astype(dtype));
  }
  return moments = std::move(fitting);
}

Optimizer::Optimizer() : state_(std::make_shared<State>()) {}

void Optimizer::step() const { take_step(*state_, {}); }

void Optimizer::step_if(const Tensor& condition) const {
  check_defined("step_if", {condition});
  check_same_dtype("step_if", "the condition", condition, DType::Bool);
  check_same_shape("step_if", "the condition", condition, {});
  take_step(*state_, condition);
}

void Optimizer::zero_grad() const {
  for (const Tensor& parameter : parameters()) parameter.set_grad({});
}

int64_t Optimizer::group_count() const { return std::ssize(state_->groups); }
double Optimizer::lr(int64_t group) const { return group_at(*state_, group).lr; }

void Optimizer::set_lr(double lr) const {
  for (int64_t group = 0; group < group_count(); ++group) set_lr(lr, group);
}

void Optimizer::set_lr(double lr, int64_t group) const {
  State::Group& chosen = group_at(*state_, group);
  check_setting(chosen.rule.name, "lr", lr);
  chosen.lr = lr;
}

const std::vector<Tensor>& Optimizer::parameters() const { return state_->parameters; }

}  // namespace tenfuse::optim
