#include <map>
#include <set>

#include "nn/optimizer_state.hpp"
#include "ops/pointwise.hpp"
#include "ops/replay.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::optim {
namespace {

/// The coefficients of the next step for each of these parameters in turn, in one upload.
Tensor next_coefficients(const std::shared_ptr<Optimizer::State>& state,
                         const std::vector<size_t>& group) {
  const Tensor& first = state->parameters[group[0]];
  const int64_t each = std::ssize(state->rule.coefficients(state->lr, 1));
  const auto next = [state, group] {
    std::vector<Scalar> numbers;
    for (const size_t index : group) {
      for (const double value : state->rule.coefficients(state->lr, ++state->steps[index]))
        numbers.emplace_back(value);
    }
    return numbers;
  };
  return reshape(
      step_values(first.device(), compute_type(first.dtype()), std::ssize(group) * each, next),
      {-1, each});
}

void update(const Optimizer::State& state, size_t index, const Tensor& coefficients) {
  const Tensor& parameter = state.parameters[index];
  std::vector<Tensor> targets = {parameter};
  std::vector<Operand> operands = {parameter, parameter.grad()};
  for (const Tensor& moment : state.moments[index]) {
    targets.push_back(moment);
    operands.emplace_back(moment);
  }
  for (int64_t i = 0; i < coefficients.size(); ++i)
    operands.emplace_back(select(coefficients, 0, i));
  operands.insert(operands.end(), state.rule.settings.begin(), state.rule.settings.end());
  write_map(state.rule.name, state.rule.update(parameter.dtype()), operands, targets);
}

}  // namespace

void check_setting(const char* optimizer, const char* name, double value, double limit) {
  if (!(value >= 0 && value < limit)) {
    fail<InvalidArgument>(optimizer, name, " is ", value, "; it must be in [0, ", limit, ")");
  }
}

Optimizer::State::State(Rule given_rule, std::vector<Tensor> given_parameters, double given_lr)
    : rule(std::move(given_rule)),
      parameters(std::move(given_parameters)),
      steps(parameters.size()),
      lr(given_lr) {
  check_setting(rule.name, "lr", lr);
  if (parameters.empty()) fail<InvalidArgument>(rule.name, "the list of parameters is empty");
  std::set<const detail::TensorState*> seen;
  for (const Tensor& parameter : parameters) {
    if (!parameter.defined() || !is_floating(parameter.dtype()) || !parameter.is_leaf()) {
      fail<InvalidArgument>(rule.name, "parameter ", seen.size(), " is not a floating-point leaf");
    }
    if (!seen.insert(&parameter.state()).second) {
      fail<InvalidArgument>(rule.name, "parameter ", seen.size(), " is listed twice");
    }
    check_writable_tensor(rule.name, parameter);
    // Made now, since a captured first step would zero them again on every replay.
    std::vector<Tensor>& own = moments.emplace_back();
    for (int i = 0; i < rule.moment_count; ++i) {
      own.push_back(zeros(parameter.shape(), {.dtype = compute_type(parameter.dtype()),
                                              .device = parameter.device()}));
    }
  }
}

void Optimizer::step() const {
  std::map<std::pair<Device, DType>, std::vector<size_t>> groups;
  for (size_t i = 0; i < parameters().size(); ++i) {
    const Tensor& parameter = parameters()[i];
    if (parameter.grad().defined())
      groups[{parameter.device(), compute_type(parameter.dtype())}].push_back(i);
  }
  for (const auto& [kind, group] : groups) {
    const Tensor coefficients = next_coefficients(state_, group);
    for (int64_t i = 0; i < std::ssize(group); ++i)
      update(*state_, group[i], select(coefficients, 0, i));
  }
}

void Optimizer::zero_grad() const {
  for (const Tensor& parameter : parameters()) parameter.set_grad({});
}

double Optimizer::lr() const { return state_->lr; }

void Optimizer::set_lr(double lr) const {
  check_setting(state_->rule.name, "lr", lr);
  state_->lr = lr;
}

const std::vector<Tensor>& Optimizer::parameters() const { return state_->parameters; }

}  // namespace tenfuse::optim
