// An optimizer's groups, and what it keeps for each parameter.

#include <set>
#include <utility>

#include "ops/core/check.hpp"
#include "ops/core/copy.hpp"
#include "optim/optimizer_state.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse::optim {
namespace {

using State = Optimizer::State;

void check_members(const char* op, const std::vector<std::vector<Tensor>>& members) {
  std::set<const detail::TensorState*> seen;
  for (const std::vector<Tensor>& group : members) {
    for (const Tensor& parameter : group) {
      if (!parameter.defined() || !is_floating(parameter.dtype()) || !parameter.is_leaf()) {
        fail<InvalidArgument>(op, "parameter ", seen.size(), " is not a floating-point leaf");
      }
      if (!seen.insert(&parameter.state()).second) {
        fail<InvalidArgument>(op, "parameter ", seen.size(), " is listed twice");
      }
      if (parameter.requires_grad()) check_writable_tensor(op, parameter);
    }
  }
  if (seen.empty()) fail<InvalidArgument>(op, "the list of parameters is empty");
}

}  // namespace

void check_setting(const char* op, const char* name, double value, double limit) {
  if (!(value >= 0 && value < limit)) {
    fail<InvalidArgument>(op, name, " is ", value, "; it must be in [0, ", limit, ")");
  }
}

State::Group& State::group_at(int64_t group) {
  if (group < 0 || group >= std::ssize(groups)) {
    fail<IndexOutOfRange>(name, "there is no group ", group, "; use 0 to ", groups.size() - 1);
  }
  return groups[group];
}

void State::add_group(const Options& options, std::vector<Tensor> added) {
  Rule rule = rule_for(name, options);
  std::vector<std::vector<Tensor>> members(groups.size());
  for (size_t i = 0; i < parameters.size(); ++i) members[records[i].group].push_back(parameters[i]);
  members.push_back(std::move(added));
  check_members(name, members);
  groups.push_back({options, std::move(rule)});
  regroup(members);
}

void State::regroup(const std::vector<std::vector<Tensor>>& members) {
  if (members.size() != groups.size()) {
    fail<InvalidArgument>(name, "there are ", groups.size(), " groups, and ", members.size(),
                          " lists of parameters");
  }
  check_members(name, members);
  std::map<const detail::TensorState*, size_t> old_places;
  for (size_t i = 0; i < parameters.size(); ++i) old_places[&parameters[i].state()] = i;
  const std::vector<int64_t> old_steps = steps();

  State next;
  next.name = name;
  std::vector<int64_t> next_steps;
  for (size_t group = 0; group < members.size(); ++group) {
    for (const Tensor& parameter : members[group]) {
      const auto old = old_places.find(&parameter.state());
      const bool stays = old != old_places.end();
      next.parameters.push_back(parameter);
      next.records.push_back(stays ? records[old->second] : Record{});
      next.records.back().group = group;
      next_steps.push_back(stays ? old_steps[old->second] : 0);
      if (parameter.requires_grad()) next.moments_of(next.records.size() - 1, groups[group].rule);
    }
  }
  next.set_steps(next_steps);
  parameters = std::move(next.parameters);
  records = std::move(next.records);
  step_counts = std::move(next.step_counts);
  ++generation;
}

void State::configure(int64_t group, const Options& options) {
  Group& chosen = group_at(group);
  Rule rule = rule_for(name, options);
  if (rule.variant != chosen.rule.variant || rule.settings != chosen.rule.settings) ++generation;
  // SGD's count tells which step is the first with momentum.
  if (std::holds_alternative<SGDOptions>(options) && rule.variant.momentum &&
      !chosen.rule.variant.momentum) {
    std::vector<int64_t> counts = steps();
    for (size_t i = 0; i < records.size(); ++i) {
      if (std::cmp_equal(records[i].group, group) && records[i].moments.empty()) counts[i] = 0;
    }
    set_steps(counts);
  }
  chosen.options = options;
  chosen.rule = std::move(rule);
  update_hosted_steps();
}

void State::update_hosted_steps() {
  std::erase_if(hosted_steps,
                [&](const HostedStep& step) { return !step.table.assign(step.numbers(*this)); });
}

void State::check_not_captured(size_t index) const {
  if (is_capturing() || is_captured_by_host(parameters[index].device())) {
    fail<InvalidArgument>(name, "parameter ", index, " has been added, unfrozen or moved, or has ",
                          "new settings; take one step before the capture");
  }
}

std::vector<Tensor> State::moments_of(size_t index, const Rule& rule) {
  const Device device = parameters[index].device();
  const DType dtype = compute_type(parameters[index].dtype());
  std::map<std::string_view, Tensor>& moments = records[index].moments;
  std::vector<Tensor> found;
  found.reserve(rule.moments.size());
  for (const char* key : rule.moments) {
    const auto old = moments.find(key);
    Tensor moment = old != moments.end() ? old->second : Tensor();
    if (!moment.defined() || moment.device() != device || moment.dtype() != dtype) {
      check_not_captured(index);
      moment = moment.defined() ? moved_for(moment, device, dtype).astype(dtype)
                                : zeros(parameters[index].shape(), {dtype, device});
      moments[key] = moment;
    }
    found.push_back(std::move(moment));
  }
  return found;
}

std::vector<int64_t> State::steps() const {
  std::vector<int64_t> all(records.size());
  for (const auto& [device, counts] : step_counts) {
    const std::vector<int64_t> local = counts.to_vector<int64_t>();
    for (size_t i = 0; i < all.size(); ++i) {
      if (records[i].counted_on == device) all[i] = local[i];
    }
  }
  return all;
}

void State::set_steps(const std::vector<int64_t>& steps) {
  std::map<Device, Tensor> counts;
  for (const Tensor& parameter : parameters) {
    const Device device = parameter.device();
    if (counts.contains(device)) continue;
    Tensor& local = counts[device] = asarray(steps, {.device = device});
    // A captured step goes on counting in the memory that it knows.
    if (const auto old = step_counts.find(device); old != step_counts.end()) {
      assign(old->second, local);
      local = old->second;
    }
  }
  step_counts = std::move(counts);
  for (size_t i = 0; i < records.size(); ++i) records[i].counted_on = parameters[i].device();
}

Optimizer::Optimizer(const char* name) : state_(std::make_shared<State>()) { state_->name = name; }

int64_t Optimizer::group_count() const { return std::ssize(state_->groups); }
double Optimizer::lr(int64_t group) const { return state_->group_at(group).lr(); }

std::optional<double> Optimizer::initial_lr(int64_t group) const {
  return state_->group_at(group).initial_lr;
}

void Optimizer::set_lr(double lr) const {
  check_setting(state_->name, "lr", lr);
  for (State::Group& group : state_->groups) group.lr() = lr;
  state_->update_hosted_steps();
}

void Optimizer::set_lr(double lr, int64_t group) const {
  State::Group& chosen = state_->group_at(group);
  check_setting(state_->name, "lr", lr);
  chosen.lr() = lr;
  state_->update_hosted_steps();
}

const std::vector<Tensor>& Optimizer::parameters() const { return state_->parameters; }

void Optimizer::set_parameters(const std::vector<std::vector<Tensor>>& groups) const {
  state_->regroup(groups);
}

}  // namespace tenfuse::optim
