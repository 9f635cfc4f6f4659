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
    for (Optimizer::State::Group& group : optimizer.state().groups)
      rates.push_back(group.initial_lr.value_or(group.lr()));
    return rates;
  }

  /// Nothing changes unless every rate is valid.
  void set(int64_t step, const std::vector<double>& bases, const std::vector<double>& rates) {
    for (const double rate : rates) check_setting("LRScheduler", "the scheduled rate", rate);
    for (size_t i = 0; i < bases.size(); ++i) {
      optimizer.state().groups[i].initial_lr = bases[i];
      optimizer.state().groups[i].lr() = rates[i];
    }
    steps = step;
    optimizer.state().update_hosted_steps();
  }

  /// With `from_last`, a group that has been scheduled before goes on from its present rate.
  void move_to(int64_t step, const std::vector<double>& bases, bool from_last) {
    std::vector<double> rates;
    rates.reserve(bases.size());
    for (int64_t group = 0; group < std::ssize(bases); ++group) {
      Point point{group, step, bases[group]};
      if (from_last && optimizer.initial_lr(group)) point.last_lr = optimizer.lr(group);
      rates.push_back(curve(point));
    }
    set(step, bases, rates);
  }
};

namespace {

using Point = LRScheduler::Point;
using Factor = std::function<double(int64_t)>;

void check_count(const char* op, const char* name, int64_t count) {
  if (count < 1) fail<InvalidArgument>(op, name, " is ", count, "; it must be 1 or more");
}

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

/// The rate lies `weight(step)` of the way from `floor` to the base rate. Going on from the last
/// rate scales its height above the floor, so that the work of other schedules is kept.
template <class Weight>
auto scaling_curve(double floor, Weight weight) {
  return [=](const Point& point) {
    const double now = weight(point.step);
    if (!point.last_lr) return std::lerp(floor, point.base_lr, now);
    const double before = point.step == 0 ? 1 : weight(point.step - 1);
    if (before == 0) return *point.last_lr + (point.base_lr - floor) * now;
    return std::lerp(floor, *point.last_lr, now / before);
  };
}

Factor checked(Factor factor) {
  if (factor == nullptr) fail<InvalidArgument>("LambdaLR", "the function is empty");
  return factor;
}

auto lambda_curve(Factor factor) {
  return [factor = checked(std::move(factor))](const Point& point) {
    return point.base_lr * factor(point.step);
  };
}

auto lambda_curve(const Optimizer& optimizer, std::vector<Factor> factors) {
  for (Factor& factor : factors) factor = checked(std::move(factor));
  return [optimizer, factors = std::move(factors)](const Point& point) {
    if (std::ssize(factors) != optimizer.group_count()) {
      fail<InvalidArgument>("LambdaLR", "there are ", factors.size(), " functions for ",
                            optimizer.group_count(), " groups");
    }
    return point.base_lr * factors[point.group](point.step);
  };
}

auto linear_curve(double start, double end, int64_t total) {
  check_setting("LinearLR", "start_factor", start);
  check_setting("LinearLR", "end_factor", end);
  check_count("LinearLR", "total_iters", total);
  return scaling_curve(
      0, [=](int64_t step) { return std::lerp(start, end, ratio(std::min(step, total), total)); });
}

auto cosine_curve(int64_t t_max, double least) {
  check_count("CosineAnnealingLR", "T_max", t_max);
  check_setting("CosineAnnealingLR", "eta_min", least);
  return scaling_curve(least, [=](int64_t step) {
    return (1 + std::cos(std::numbers::pi * ratio(step, t_max))) / 2;
  });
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
  return [schedulers, starts](Point point) {
    const auto current = std::ranges::upper_bound(starts, point.step) - starts.begin() - 1;
    point.step -= starts[current];
    if (point.step == 0) point.last_lr.reset();
    return schedulers[current].state().curve(point);
  };
}

}  // namespace

LRScheduler::LRScheduler(const Optimizer& optimizer, Curve curve)
    : state_(std::make_shared<State>(State{optimizer, std::move(curve)})) {
  state_->move_to(0, state_->base_lrs(), true);
}

void LRScheduler::step() const {
  for (const auto& [device, counts] : state_->optimizer.state().step_counts) {
    if (is_captured_by_host(device)) {
      fail<InvalidArgument>("LRScheduler", "another library's graph cannot replay a schedule; ",
                            "call step between the replays");
    }
  }
  on_each_run([state = state_] { state->move_to(state->steps + 1, state->base_lrs(), true); });
}

int64_t LRScheduler::last_epoch() const { return state_->steps; }

std::vector<double> LRScheduler::get_last_lr() const {
  std::vector<double> rates;
  for (Optimizer::State::Group& group : state_->optimizer.state().groups)
    rates.push_back(group.lr());
  return rates;
}

nn::StateDict LRScheduler::state_dict() const {
  return {{"last_epoch", full({}, state_->steps)},
          {"base_lrs", asarray(state_->base_lrs())},
          {"last_lrs", asarray(get_last_lr())}};
}

void LRScheduler::load_state_dict(const nn::StateDict& state) const {
  nn::StateDict own = state_dict();
  // The files of version 0.1.0 lack the rates, which there followed from the base rates alone.
  const bool has_rates = state.contains("last_lrs");
  if (!has_rates) own.erase("last_lrs");
  nn::copy_state("schedule", own, state);
  check_setting("load_state_dict", "last_epoch", own.at("last_epoch").item(), 0x1p62);
  const auto step = own.at("last_epoch").item<int64_t>();
  const std::vector<double> bases = own.at("base_lrs").to_vector();
  for (const double base : bases) check_setting("load_state_dict", "a base rate", base);
  if (has_rates) {
    state_->set(step, bases, own.at("last_lrs").to_vector());
  } else {
    state_->move_to(step, bases, false);
  }
}

LambdaLR::LambdaLR(const Optimizer& optimizer, Factor lr_lambda)
    : LRScheduler(optimizer, lambda_curve(std::move(lr_lambda))) {}

LambdaLR::LambdaLR(const Optimizer& optimizer, std::vector<Factor> lr_lambdas)
    : LRScheduler(optimizer, lambda_curve(optimizer, std::move(lr_lambdas))) {}

LinearLR::LinearLR(const Optimizer& optimizer, double start_factor, double end_factor,
                   int64_t total_iters)
    : LRScheduler(optimizer, linear_curve(start_factor, end_factor, total_iters)) {}

CosineAnnealingLR::CosineAnnealingLR(const Optimizer& optimizer, int64_t t_max, double eta_min)
    : LRScheduler(optimizer, cosine_curve(t_max, eta_min)) {}

SequentialLR::SequentialLR(const Optimizer& optimizer, const std::vector<LRScheduler>& schedulers,
                           const std::vector<int64_t>& milestones)
    : LRScheduler(optimizer, sequential_curve(optimizer, schedulers, milestones)) {}

}  // namespace tenfuse::optim::lr_scheduler
