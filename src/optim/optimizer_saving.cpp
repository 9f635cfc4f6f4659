// An optimizer's state dict.

#include "core/fail.hpp"
#include "nn/state_dict.hpp"
#include "optim/optimizer_state.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse::optim {
namespace {

using State = Optimizer::State;

constexpr const char* kOp = "load_state_dict";

std::string group_key(size_t group, const char* name) {
  return concat("param_groups.", group, '.', name);
}
std::string state_key(size_t index, std::string_view name) {
  return concat("state.", index, '.', name);
}

/// Calls `visit(name, member)` for each of the options.
template <class Visit>
void for_each_setting(Options& options, const Visit& visit) {
  std::visit(
      [&](auto& each) {
        visit("lr", each.lr);
        visit("weight_decay", each.weight_decay);
        visit("maximize", each.maximize);
      },
      options);
  if (auto* sgd = std::get_if<SGDOptions>(&options)) {
    visit("momentum", sgd->momentum);
    visit("dampening", sgd->dampening);
    visit("nesterov", sgd->nesterov);
  } else if (auto* adam = std::get_if<AdamOptions>(&options)) {
    visit("betas", adam->betas);
    visit("eps", adam->eps);
    visit("amsgrad", adam->amsgrad);
    visit("decoupled_weight_decay", adam->decoupled_weight_decay);
  } else if (auto* rmsprop = std::get_if<RMSpropOptions>(&options)) {
    visit("alpha", rmsprop->alpha);
    visit("eps", rmsprop->eps);
    visit("momentum", rmsprop->momentum);
    visit("centered", rmsprop->centered);
  }
}

Tensor as_tensor(double value) { return from_host(&value, DType::Float64, {}); }
Tensor as_tensor(bool value) { return from_host(&value, DType::Bool, {}); }
Tensor as_tensor(const std::array<double, 2>& pair) { return asarray({pair[0], pair[1]}); }

void read(const Tensor& saved, double& value) { value = saved.item(); }
void read(const Tensor& saved, bool& value) { value = saved.item() != 0; }
void read(const Tensor& saved, std::array<double, 2>& pair) {
  saved.copy_to_host(pair.data(), DType::Float64);
}

/// The settings and the counts of steps.
nn::StateDict numbers_of(State& state, const std::vector<int64_t>& steps) {
  nn::StateDict numbers;
  for (size_t i = 0; i < state.groups.size(); ++i) {
    State::Group& group = state.groups[i];
    for_each_setting(group.options, [&](const char* name, const auto& value) {
      numbers[group_key(i, name)] = as_tensor(value);
    });
    if (group.initial_lr) numbers[group_key(i, "initial_lr")] = as_tensor(*group.initial_lr);
  }
  for (size_t i = 0; i < steps.size(); ++i)
    numbers[state_key(i, "step")] = from_host(&steps[i], DType::Int64, {});
  return numbers;
}

/// Before a parameter's first step its moments are zeros, and are left out.
void add_moments(State& state, const std::vector<State::Group>& groups,
                 const std::vector<int64_t>& steps, nn::StateDict& all) {
  for (size_t index = 0; index < steps.size(); ++index) {
    if (steps[index] == 0) continue;
    const Rule& rule = groups[state.records[index].group].rule;
    const std::vector<Tensor> moments = state.moments_of(index, rule);
    for (size_t i = 0; i < moments.size(); ++i)
      all[state_key(index, rule.moments[i])] = moments[i].detach();
  }
}

/// The numbers to ask of `given`, in tensors of no consequence. A setting other than the rate may
/// be absent, as it is from the files of version 0.1.0, and then stays as it is.
nn::StateDict numbers_to_load(State& state, const nn::StateDict& given) {
  nn::StateDict numbers = numbers_of(state, std::vector<int64_t>(state.records.size()));
  for (size_t i = 0; i < state.groups.size(); ++i)
    numbers[group_key(i, "initial_lr")] = as_tensor(0.0);
  std::erase_if(numbers, [&](const auto& entry) {
    const std::string& key = entry.first;
    return key.starts_with("param_groups.") && !key.ends_with(".lr") && !given.contains(key);
  });
  return numbers;
}

std::vector<State::Group> groups_in(const nn::StateDict& numbers, const State& state) {
  std::vector<State::Group> groups = state.groups;
  for (size_t i = 0; i < groups.size(); ++i) {
    State::Group& group = groups[i];
    for_each_setting(group.options, [&](const char* name, auto& value) {
      const auto saved = numbers.find(group_key(i, name));
      if (saved != numbers.end()) read(saved->second, value);
    });
    if (const auto saved = numbers.find(group_key(i, "initial_lr")); saved != numbers.end())
      group.initial_lr = saved->second.item();
    if (state.name == std::string_view("AdamW"))
      std::get<AdamOptions>(group.options).decoupled_weight_decay = true;
    group.rule = rule_for(kOp, group.options);
  }
  return groups;
}

}  // namespace

nn::StateDict Optimizer::state_dict() const {
  const std::vector<int64_t> steps = state_->steps();
  nn::StateDict all = numbers_of(*state_, steps);
  add_moments(*state_, state_->groups, steps, all);
  return all;
}

void Optimizer::load_state_dict(const nn::StateDict& state) const {
  // The numbers come first: they say which moments to expect.
  nn::StateDict own = numbers_to_load(*state_, state);
  nn::copy_state("optimizer", own, state, false);
  for (const auto& [key, number] : own) {
    if (number.ndim() == 0) check_setting(kOp, key.c_str(), number.item(), 0x1p62);
  }
  const std::vector<State::Group> groups = groups_in(own, *state_);
  std::vector<int64_t> steps(state_->records.size());
  for (size_t i = 0; i < steps.size(); ++i) steps[i] = own.at(state_key(i, "step")).item<int64_t>();
  add_moments(*state_, groups, steps, own);
  nn::copy_state("optimizer", own, state);

  for (int64_t i = 0; i < group_count(); ++i) {
    state_->configure(i, groups[i].options);
    state_->groups[i].initial_lr = groups[i].initial_lr;
  }
  state_->set_steps(steps);
  for (size_t i = 0; i < steps.size(); ++i) {
    for (const auto& [key, moment] : state_->records[i].moments) {
      if (!own.contains(state_key(i, key))) assign(moment, 0);
    }
  }
}

}  // namespace tenfuse::optim
