// An optimizer's state dict.

#include "core/fail.hpp"
#include "nn/state_dict.hpp"
#include "optim/optimizer_state.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse::optim {
namespace {

using State = Optimizer::State;

std::string lr_key(size_t group) { return concat("param_groups.", group, ".lr"); }
std::string state_key(size_t index, const char* name) { return concat("state.", index, '.', name); }

/// The learning rates and the counts of steps.
nn::StateDict numbers_of(const State& state) {
  nn::StateDict numbers;
  for (size_t i = 0; i < state.groups.size(); ++i)
    numbers[lr_key(i)] = full({}, state.groups[i].lr, {.dtype = DType::Float64});
  for (size_t i = 0; i < state.records.size(); ++i)
    numbers[state_key(i, "step")] = full({}, state.records[i].steps);
  return numbers;
}

/// Before a parameter's first step its moments are zeros, and are left out.
void add_moments(State& state, size_t index, int64_t steps, nn::StateDict& all) {
  if (steps == 0) return;
  const std::vector<Tensor>& moments = state.moments_of(index);
  for (size_t i = 0; i < moments.size(); ++i)
    all[state_key(index, state.rule_of(index).moments[i])] = moments[i].detach();
}

}  // namespace

nn::StateDict Optimizer::state_dict() const {
  nn::StateDict all = numbers_of(*state_);
  for (size_t i = 0; i < state_->records.size(); ++i)
    add_moments(*state_, i, state_->records[i].steps, all);
  return all;
}

void Optimizer::load_state_dict(const nn::StateDict& state) const {
  // The numbers come first, into tensors of no consequence: they say which moments to expect.
  nn::StateDict own = numbers_of(*state_);
  nn::copy_state("optimizer", own, state, false);
  for (const auto& [key, number] : own) {
    check_setting("load_state_dict", key.c_str(), number.item(), 0x1p62);
  }
  const auto steps = [&](size_t index) { return own.at(state_key(index, "step")).item<int64_t>(); };
  for (size_t i = 0; i < state_->records.size(); ++i) add_moments(*state_, i, steps(i), own);
  nn::copy_state("optimizer", own, state);

  for (size_t i = 0; i < state_->groups.size(); ++i)
    state_->groups[i].lr = own.at(lr_key(i)).item();
  for (size_t i = 0; i < state_->records.size(); ++i) {
    State::Record& record = state_->records[i];
    record.steps = steps(i);
    if (record.steps > 0) continue;
    for (const Tensor& moment : record.moments) assign(moment, 0);
  }
}

}  // namespace tenfuse::optim
