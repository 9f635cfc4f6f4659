#include "tenfuse/optim/lr_scheduler.hpp"

#include <algorithm>
#include <numbers>

#include "core/fail.hpp"
#include "nn/state_dict.hpp"
#include "ops/core/replay.hpp"
#include "optim/optimizer_state.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse::optim::lr_scheduler {

struct LRScheduler::State {
  Optimizer optimizer;
  Curve curve;
  int64_t steps = 0;

  std::vector<double> base_lrs() const {
    std::vector<double> rates;
    for (const Optimizer::State::Group& group : optimizer.state().groups)
      rates.push_back(group.initial_lr.value_or(group.lr));
    return rates;
  }

  /// Nothing changes if the curve throws, or gives no valid rate.
  void move_to(int64_t step, const std::vector<double>& bases) {
    std::vector<double> rates;
    rates.reserve(bases.size());
    for (const double base : bases) {
      check_setting("LRScheduler", "the scheduled rate", rates.emplace_back(curve(base, step)));
    }
    for (size_t i = 0; i < bases.size(); ++i) {
      optimizer.state().groups[i].initial_lr = bases[i];
      optimizer.state().groups[i].lr = rates[i];
    }
    steps = step;
  }
};

namespace {

void check_count(const char* op, const char* name, int64_t count) {
  if (count < 1) fail<InvalidArgument>(op, name, " is ", count, "; it must be 1 or more");
}

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

auto lambda_curve(std::function<double(int64_t)> factor) {
  if (factor == nullptr) fail<InvalidArgument>("LambdaLR", "the function is empty");
  return [factor = std::move(factor)](double base, int64_t step) { return base * factor(step); };
}

auto linear_curve(double start, double end, int64_t total) {
  check_setting("LinearLR", "start_factor", start);
  check_setting("LinearLR", "end_factor", end);
  check_count("LinearLR", "total_iters", total);
  return [=](double base, int64_t step) {
    return base * std::lerp(start, end, ratio(std::min(step, total), total));
  };
}

auto cosine_curve(int64_t t_max, double least) {
  check_count("CosineAnnealingLR", "T_max", t_max);
  check_setting("CosineAnnealingLR", "eta_min", least);
  return [=](double base, int64_t step) {
    return std::lerp(least, base, (1 + std::cos(std::numbers::pi * ratio(step, t_max))) / 2);
  };
}

auto sequential_curve(const Optimizer& optimizer, const std::vector<LRScheduler>& schedulers,
                      const std::vector<int64_t>& milestones) {
  constexpr const char* kOp = "SequentialLR";
  if (schedulers.size() != milestones.size() + 1) {
    fail<InvalidArgument>(kOp, "there are ", schedulers.size(), " schedulers and ",
                          milestones.size(), " milestones; give one milestone fewer");
  }
  std::vector<int64_t> starts = milestones;
  starts.insert(starts.begin(), 0);
  if (!std::ranges::is_sorted(starts)) fail<InvalidArgument>(kOp, "milestones must rise from 0");
  for (const LRScheduler& scheduler : schedulers) {
    if (&scheduler.state().optimizer.state() != &optimizer.state()) {
      fail<InvalidArgument>(kOp, "a scheduler belongs to another optimizer");
    }
  }
  return [schedulers, starts](double base, int64_t step) {
    const auto current = std::ranges::upper_bound(starts, step) - starts.begin() - 1;
    return schedulers[current].state().curve(base, step - starts[current]);
  };
}

}  // namespace

LRScheduler::LRScheduler(const Optimizer& optimizer, Curve curve)
    : state_(std::make_shared<State>(State{optimizer, std::move(curve)})) {
  state_->move_to(0, state_->base_lrs());
}

void LRScheduler::step() const {
  on_each_run([state = state_] { state->move_to(state->steps + 1, state->base_lrs()); });
}

int64_t LRScheduler::last_epoch() const { return state_->steps; }

std::vector<double> LRScheduler::get_last_lr() const {
  std::vector<double> rates;
  for (const Optimizer::State::Group& group : state_->optimizer.state().groups)
    rates.push_back(group.lr);
  return rates;
}

nn::StateDict LRScheduler::state_dict() const {
  return {{"last_epoch", full({}, state_->steps)}, {"base_lrs", asarray(state_->base_lrs())}};
}

void LRScheduler::load_state_dict(const nn::StateDict& state) const {
  const nn::StateDict own = state_dict();
  nn::copy_state("schedule", own, state);
  check_setting("load_state_dict", "last_epoch", own.at("last_epoch").item(), 0x1p62);
  state_->move_to(own.at("last_epoch").item<int64_t>(), own.at("base_lrs").to_vector());
}

LambdaLR::LambdaLR(const Optimizer& optimizer, std::function<double(int64_t)> lr_lambda)
    : LRScheduler(optimizer, lambda_curve(std::move(lr_lambda))) {}

LinearLR::LinearLR(const Optimizer& optimizer, double start_factor, double end_factor,
                   int64_t total_iters)
    : LRScheduler(optimizer, linear_curve(start_factor, end_factor, total_iters)) {}

CosineAnnealingLR::CosineAnnealingLR(const Optimizer& optimizer, int64_t t_max, double eta_min)
    : LRScheduler(optimizer, cosine_curve(t_max, eta_min)) {}

SequentialLR::SequentialLR(const Optimizer& optimizer, const std::vector<LRScheduler>& schedulers,
                           const std::vector<int64_t>& milestones)
    : LRScheduler(optimizer, sequential_curve(optimizer, schedulers, milestones)) {}

}  // namespace tenfuse::optim::lr_scheduler
