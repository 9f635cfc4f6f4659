#include "core/fail.hpp"
#include "nn/optimizer_state.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::optim {
namespace {

Results plain_sgd(DType dtype, bool decays) {
  const auto [parameter, grad, lr, gain, weight_decay] = operands<5>();
  return {{parameter - lr * (decays ? grad + weight_decay * parameter : grad), dtype}};
}

Results momentum_sgd(DType dtype, bool decays, bool nesterov) {
  const auto [parameter, grad, velocity, lr, gain, weight_decay, momentum] = operands<7>();
  const Expr slope = decays ? grad + weight_decay * parameter : grad;
  const Expr faster = momentum * velocity + gain * slope;
  return {{parameter - lr * (nesterov ? slope + momentum * faster : faster), dtype},
          {faster, compute_type(dtype)}};
}

Rule sgd_rule(const SGDOptions& options) {
  check_setting("SGD", "momentum", options.momentum);
  check_setting("SGD", "dampening", options.dampening);
  check_setting("SGD", "weight_decay", options.weight_decay);
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
    fail<InvalidArgument>("SGD", "nesterov needs a momentum, and no dampening");
  }
  return {
      .name = "SGD",
      .moment_count = options.momentum != 0 ? 1 : 0,
      // The first step's velocity is the whole gradient.
      .coefficients =
          [options](double lr, int64_t step) {
            return std::vector{lr, step == 1 ? 1 : 1 - options.dampening};
          },
      .settings = {options.weight_decay, options.momentum},
      .update = [options](DType dtype) -> const Formula& {
        const auto make = [](DType dtype, bool has_momentum, bool decays, bool nesterov) {
          return has_momentum ? momentum_sgd(dtype, decays, nesterov) : plain_sgd(dtype, decays);
        };
        return cached_formula(make, dtype, options.momentum != 0, options.weight_decay != 0,
                              options.nesterov);
      },
  };
}

Results adamw(DType dtype) {
  const auto [parameter, grad, mean, square, shrink, step_size, correction, beta1, rest1, beta2,
              rest2, eps] = operands<12>();
  const Expr new_mean = beta1 * mean + rest1 * grad;
  const Expr new_square = beta2 * square + rest2 * grad * grad;
  return {
      {parameter * shrink - step_size * new_mean / (sqrt(new_square) * correction + eps), dtype},
      {new_mean, compute_type(dtype)},
      {new_square, compute_type(dtype)}};
}

Rule adamw_rule(const AdamWOptions& options) {
  const auto [beta1, beta2] = options.betas;
  check_setting("AdamW", "betas[0]", beta1, 1);
  check_setting("AdamW", "betas[1]", beta2, 1);
  check_setting("AdamW", "eps", options.eps);
  check_setting("AdamW", "weight_decay", options.weight_decay);
  return {
      .name = "AdamW",
      .moment_count = 2,
      .coefficients =
          [options](double lr, int64_t step) {
            const auto unbiased = [step](double beta) {
              return 1 - std::pow(beta, static_cast<double>(step));
            };
            return std::vector{1 - lr * options.weight_decay, lr / unbiased(options.betas[0]),
                               1 / std::sqrt(unbiased(options.betas[1]))};
          },
      // 1 - beta is taken here, in float64: in float32 it would keep only four digits.
      .settings = {beta1, 1 - beta1, beta2, 1 - beta2, options.eps},
      .update = [](DType dtype) -> const Formula& {
        return cached_formula([](DType key) { return adamw(key); }, dtype);
      },
  };
}

}  // namespace

SGD::SGD(std::vector<Tensor> parameters, const SGDOptions& options)
    : Optimizer(std::make_shared<State>(sgd_rule(options), std::move(parameters), options.lr)) {}

AdamW::AdamW(std::vector<Tensor> parameters, const AdamWOptions& options)
    : Optimizer(std::make_shared<State>(adamw_rule(options), std::move(parameters), options.lr)) {}

}  // namespace tenfuse::optim
