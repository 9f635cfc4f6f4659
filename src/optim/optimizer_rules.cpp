// Each optimizer's formula. 1 - beta and the like are taken on the host, in float64: in float32
// they would keep only four digits.

#include <algorithm>

#include "core/fail.hpp"
#include "optim/optimizer_state.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::optim {
namespace {

using Exprs = std::vector<Expr>;

void sgd(const Variant& variant, Terms& terms) {
  const Expr& lr = terms.coefficients[0];
  const Expr& gain = terms.coefficients[1];
  const Expr& momentum = terms.settings[0];
  Expr direction = terms.slope;
  if (variant.momentum) {
    Expr& velocity = terms.moments[0];
    velocity = momentum * velocity + gain * terms.slope;
    direction = variant.nesterov ? terms.slope + momentum * velocity : velocity;
  }
  terms.parameter = terms.parameter - lr * direction;
}

Rule rule_of(const char* op, const SGDOptions& options) {
  check_setting(op, "momentum", options.momentum);
  check_setting(op, "dampening", options.dampening);
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
    fail<InvalidArgument>(op, "nesterov needs a momentum, and no dampening");
  }
  Rule rule{.variant = {.maximize = options.maximize,
                        .decays = options.weight_decay != 0,
                        .momentum = options.momentum != 0,
                        .nesterov = options.nesterov},
            .moments = {},
            .numbers =
                [gain = 1 - options.dampening](double lr, double /*weight_decay*/) {
                  return std::vector{lr, gain};
                },
            // The first step's velocity is the whole gradient.
            .coefficients =
                [](const Expr& step, const Exprs& numbers) {
                  return Exprs{numbers[0], where(step > 1, numbers[1], 1)};
                },
            .settings = {options.momentum, options.dampening},
            .update = sgd};
  if (rule.variant.momentum) rule.moments.push_back("momentum_buffer");
  return rule;
}

void adam(const Variant& variant, Terms& terms) {
  const Expr& shrink = terms.coefficients[0];
  const Expr& step_size = terms.coefficients[1];
  const Expr& correction = terms.coefficients[2];
  const Expr& eps = terms.settings[4];
  Expr& mean = terms.moments[0];
  Expr& square = terms.moments[1];
  mean = terms.settings[0] * mean + terms.settings[1] * terms.slope;
  square = terms.settings[2] * square + terms.settings[3] * terms.slope * terms.slope;
  if (variant.amsgrad) terms.moments[2] = maximum(terms.moments[2], square);
  const Expr& scale = variant.amsgrad ? terms.moments[2] : square;
  terms.parameter = terms.parameter * shrink - step_size * mean / (sqrt(scale) * correction + eps);
}

Rule rule_of(const char* op, const AdamOptions& options) {
  const auto [beta1, beta2] = options.betas;
  check_setting(op, "betas[0]", beta1, 1);
  check_setting(op, "betas[1]", beta2, 1);
  check_setting(op, "eps", options.eps);
  // The limit keeps the logarithm of 0 finite.
  const auto log_of = [](double beta) { return std::max(std::log(beta), -1000.0); };
  const auto numbers = [decoupled = options.decoupled_weight_decay, log1 = log_of(beta1),
                        log2 = log_of(beta2)](double lr, double weight_decay) {
    return std::vector{decoupled ? 1 - lr * weight_decay : 1, lr, log1, log2};
  };
  // 1 - beta^step, by expm1, which keeps its digits while beta^step is near 1.
  const auto coefficients = [](const Expr& step, const Exprs& given) {
    return Exprs{given[0], given[1] / -expm1(step * given[2]), 1 / sqrt(-expm1(step * given[3]))};
  };
  Rule rule{.variant = {.maximize = options.maximize,
                        .decays = options.weight_decay != 0 && !options.decoupled_weight_decay,
                        .amsgrad = options.amsgrad},
            .moments = {"exp_avg", "exp_avg_sq"},
            .numbers = numbers,
            .coefficients = coefficients,
            .settings = {beta1, 1 - beta1, beta2, 1 - beta2, options.eps,
                         options.decoupled_weight_decay ? 1.0 : 0.0},
            .update = adam};
  if (options.amsgrad) rule.moments.push_back("max_exp_avg_sq");
  return rule;
}

void rmsprop(const Variant& variant, Terms& terms) {
  const Expr& lr = terms.coefficients[0];
  const Expr& alpha = terms.settings[0];
  const Expr& rest = terms.settings[1];
  const Expr& eps = terms.settings[2];
  const Expr& momentum = terms.settings[3];
  Expr& square = terms.moments[0];
  square = alpha * square + rest * terms.slope * terms.slope;
  Expr variance = square;
  if (variant.centered) {
    Expr& mean = terms.moments[1];
    mean = alpha * mean + rest * terms.slope;
    // Under a steady gradient, rounding can take the difference below 0.
    variance = relu(square - mean * mean);
  }
  Expr direction = terms.slope / (sqrt(variance) + eps);
  if (variant.momentum) {
    direction = momentum * terms.moments.back() + direction;
    terms.moments.back() = direction;
  }
  terms.parameter = terms.parameter - lr * direction;
}

Rule rule_of(const char* op, const RMSpropOptions& options) {
  check_setting(op, "alpha", options.alpha);
  check_setting(op, "eps", options.eps);
  check_setting(op, "momentum", options.momentum);
  Rule rule{.variant = {.maximize = options.maximize,
                        .decays = options.weight_decay != 0,
                        .momentum = options.momentum != 0,
                        .centered = options.centered},
            .moments = {"square_avg"},
            .numbers = [](double lr, double /*weight_decay*/) { return std::vector{lr}; },
            .coefficients = [](const Expr& /*step*/, const Exprs& numbers) { return numbers; },
            .settings = {options.alpha, 1 - options.alpha, options.eps, options.momentum},
            .update = rmsprop};
  if (options.centered) rule.moments.push_back("grad_avg");
  if (rule.variant.momentum) rule.moments.push_back("momentum_buffer");
  return rule;
}

AdamOptions decoupled(const AdamWOptions& options) {
  const auto [lr, betas, eps, weight_decay, amsgrad, maximize] = options;
  return {lr, betas, eps, weight_decay, amsgrad, maximize, true};
}

}  // namespace

Rule rule_for(const char* op, const Options& options) {
  return std::visit(
      [op](const auto& each) {
        check_setting(op, "lr", each.lr);
        check_setting(op, "weight_decay", each.weight_decay);
        return rule_of(op, each);
      },
      options);
}

SGD::SGD(std::vector<Tensor> parameters, const SGDOptions& options) : Optimizer("SGD") {
  add_param_group(std::move(parameters), options);
}

void SGD::add_param_group(std::vector<Tensor> parameters, const SGDOptions& options) const {
  state().add_group(options, std::move(parameters));
}

SGDOptions SGD::options(int64_t group) const {
  return std::get<SGDOptions>(state().group_at(group).options);
}

void SGD::set_options(const SGDOptions& options, int64_t group) const {
  state().configure(group, options);
}

Adam::Adam(std::vector<Tensor> parameters, const AdamOptions& options) : Optimizer("Adam") {
  add_param_group(std::move(parameters), options);
}

void Adam::add_param_group(std::vector<Tensor> parameters, const AdamOptions& options) const {
  state().add_group(options, std::move(parameters));
}

AdamOptions Adam::options(int64_t group) const {
  return std::get<AdamOptions>(state().group_at(group).options);
}

void Adam::set_options(const AdamOptions& options, int64_t group) const {
  state().configure(group, options);
}

AdamW::AdamW(std::vector<Tensor> parameters, const AdamWOptions& options) : Optimizer("AdamW") {
  add_param_group(std::move(parameters), options);
}

void AdamW::add_param_group(std::vector<Tensor> parameters, const AdamWOptions& options) const {
  state().add_group(decoupled(options), std::move(parameters));
}

AdamWOptions AdamW::options(int64_t group) const {
  const auto& own = std::get<AdamOptions>(state().group_at(group).options);
  return {own.lr, own.betas, own.eps, own.weight_decay, own.amsgrad, own.maximize};
}

void AdamW::set_options(const AdamWOptions& options, int64_t group) const {
  state().configure(group, decoupled(options));
}

RMSprop::RMSprop(std::vector<Tensor> parameters, const RMSpropOptions& options)
    : Optimizer("RMSprop") {
  add_param_group(std::move(parameters), options);
}

void RMSprop::add_param_group(std::vector<Tensor> parameters, const RMSpropOptions& options) const {
  state().add_group(options, std::move(parameters));
}

RMSpropOptions RMSprop::options(int64_t group) const {
  return std::get<RMSpropOptions>(state().group_at(group).options);
}

void RMSprop::set_options(const RMSpropOptions& options, int64_t group) const {
  state().configure(group, options);
}

}  // namespace tenfuse::optim
