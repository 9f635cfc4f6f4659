// Each optimizer's formula. 1 - beta and the like are taken on the host, in float64: in float32
// they would keep only four digits.

#include "core/fail.hpp"
#include "optim/optimizer_state.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::optim {
namespace {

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

Rule sgd_rule(const SGDOptions& options) {
  check_setting("SGD", "momentum", options.momentum);
  check_setting("SGD", "dampening", options.dampening);
  check_setting("SGD", "weight_decay", options.weight_decay);
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
    fail<InvalidArgument>("SGD", "nesterov needs a momentum, and no dampening");
  }
  Rule rule{.name = "SGD",
            .variant = {.maximize = options.maximize,
                        .decays = options.weight_decay != 0,
                        .momentum = options.momentum != 0,
                        .nesterov = options.nesterov},
            .weight_decay = options.weight_decay,
            .moments = {},
            // The first step's velocity is the whole gradient.
            .coefficients =
                [options](double lr, int64_t step) {
                  return std::vector{lr, step == 1 ? 1 : 1 - options.dampening};
                },
            .settings = {options.momentum},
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

Rule adam_rule(const char* name, const AdamOptions& options) {
  const auto [beta1, beta2] = options.betas;
  check_setting(name, "betas[0]", beta1, 1);
  check_setting(name, "betas[1]", beta2, 1);
  check_setting(name, "eps", options.eps);
  check_setting(name, "weight_decay", options.weight_decay);
  const auto coefficients = [options](double lr, int64_t step) {
    const auto unbiased = [step](double beta) {
      return 1 - std::pow(beta, static_cast<double>(step));
    };
    return std::vector{options.decoupled_weight_decay ? 1 - lr * options.weight_decay : 1,
                       lr / unbiased(options.betas[0]), 1 / std::sqrt(unbiased(options.betas[1]))};
  };
  Rule rule{.name = name,
            .variant = {.maximize = options.maximize,
                        .decays = options.weight_decay != 0 && !options.decoupled_weight_decay,
                        .amsgrad = options.amsgrad},
            .weight_decay = options.weight_decay,
            .moments = {"exp_avg", "exp_avg_sq"},
            .coefficients = coefficients,
            .settings = {beta1, 1 - beta1, beta2, 1 - beta2, options.eps},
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

Rule rmsprop_rule(const RMSpropOptions& options) {
  check_setting("RMSprop", "alpha", options.alpha);
  check_setting("RMSprop", "eps", options.eps);
  check_setting("RMSprop", "weight_decay", options.weight_decay);
  check_setting("RMSprop", "momentum", options.momentum);
  Rule rule{.name = "RMSprop",
            .variant = {.maximize = options.maximize,
                        .decays = options.weight_decay != 0,
                        .momentum = options.momentum != 0,
                        .centered = options.centered},
            .weight_decay = options.weight_decay,
            .moments = {"square_avg"},
            .coefficients = [](double lr, int64_t /*step*/) { return std::vector{lr}; },
            .settings = {options.alpha, 1 - options.alpha, options.eps, options.momentum},
            .update = rmsprop};
  if (options.centered) rule.moments.push_back("grad_avg");
  if (rule.variant.momentum) rule.moments.push_back("momentum_buffer");
  return rule;
}

}  // namespace

SGD::SGD(std::vector<Tensor> parameters, const SGDOptions& options) {
  add_param_group(std::move(parameters), options);
}

void SGD::add_param_group(std::vector<Tensor> parameters, const SGDOptions& options) const {
  state().add_group(sgd_rule(options), std::move(parameters), options.lr);
}

Adam::Adam(std::vector<Tensor> parameters, const AdamOptions& options) {
  add_param_group(std::move(parameters), options);
}

void Adam::add_param_group(std::vector<Tensor> parameters, const AdamOptions& options) const {
  state().add_group(adam_rule("Adam", options), std::move(parameters), options.lr);
}

AdamW::AdamW(std::vector<Tensor> parameters, const AdamWOptions& options) {
  add_param_group(std::move(parameters), options);
}

void AdamW::add_param_group(std::vector<Tensor> parameters, const AdamWOptions& options) const {
  const auto [lr, betas, eps, weight_decay, amsgrad, maximize] = options;
  state().add_group(adam_rule("AdamW", {lr, betas, eps, weight_decay, amsgrad, maximize, true}),
                    std::move(parameters), lr);
}

RMSprop::RMSprop(std::vector<Tensor> parameters, const RMSpropOptions& options) {
  add_param_group(std::move(parameters), options);
}

void RMSprop::add_param_group(std::vector<Tensor> parameters, const RMSpropOptions& options) const {
  state().add_group(rmsprop_rule(options), std::move(parameters), options.lr);
}

}  // namespace tenfuse::optim
