#include "tenfuse/nn/clip_grad.hpp"

#include <cmath>

#include "ops/core/map_list.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::nn {
namespace {

void check_limit(const char* op, const char* name, double limit) {
  if (!(limit >= 0)) fail<InvalidArgument>(op, name, " is ", limit, "; it must be 0 or more");
}

std::vector<Tensor> gradients_of(const char* op, const std::vector<Tensor>& parameters) {
  std::vector<Tensor> gradients;
  for (const Tensor& parameter : parameters) {
    check_defined(op, {parameter});
    const Tensor grad = parameter.grad();
    if (!grad.defined()) continue;
    check_writable_tensor(op, grad);
    gradients.push_back(grad);
  }
  return gradients;
}

/// For runs of the tensors' elements, the sum of |x|^power, or the largest |x| if that is infinite.
/// The terms are reduced as they are made, and never stored.
Tensor totals_of_runs(const char* op, const std::vector<Tensor>& tensors, double power,
                      const TensorOptions& options) {
  const auto make = [](DType dtype, bool squares, bool largest) {
    const auto [x, exponent] = operands<2>();
    const Expr wide = x.astype(dtype);
    if (largest) return Result{abs(wide), dtype, ReduceAxis::Columns, ReduceOp::Max};
    return Result{squares ? wide * wide : pow(abs(wide), exponent), dtype, ReduceAxis::Columns};
  };
  int64_t count = 0;
  for (const Tensor& x : tensors) count += MapList::run_count(x);
  const Tensor totals = empty({count}, options);
  const Formula& formula = cached_formula(make, totals.dtype(), power == 2, std::isinf(power));
  MapList maps(op);
  int64_t first = 0;
  for (const Tensor& x : tensors) {
    const int64_t last = first + MapList::run_count(x);
    maps.add_totals(formula, x.to(options.device), {power}, slice(totals, 0, first, last));
    first = last;
  }
  maps.run();
  return totals;
}

Tensor total_norm(const char* op, const std::vector<Tensor>& tensors, double norm_type) {
  if (!(norm_type > 0)) {
    fail<InvalidArgument>(op, "norm_type is ", norm_type, "; it must be above 0");
  }
  const auto guard = no_grad();
  TensorOptions options{.dtype = DType::Float32};
  std::vector<Tensor> filled;
  for (const Tensor& x : tensors) {
    check_floating(op, x);
    if (x.dtype() == DType::Float64) options.dtype = DType::Float64;
    if (x.size() > 0) filled.push_back(x);
  }
  if (!tensors.empty()) options.device = tensors[0].device();
  if (filled.empty()) return zeros({}, options);
  const Tensor totals = totals_of_runs(op, filled, norm_type, options);
  if (std::isinf(norm_type)) return max(totals);
  return norm_type == 2 ? sqrt(sum(totals)) : pow(sum(totals), 1 / norm_type);
}

}  // namespace

Tensor get_total_norm(const std::vector<Tensor>& tensors, double norm_type) {
  return total_norm("get_total_norm", tensors, norm_type);
}

Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm, double norm_type) {
  constexpr const char* kOp = "clip_grad_norm_";
  check_limit(kOp, "max_norm", max_norm);
  const std::vector<Tensor> gradients = gradients_of(kOp, parameters);
  Tensor norm = total_norm(kOp, gradients, norm_type);
  const Tensor factor = minimum(max_norm / (norm + 1e-6), 1);
  const auto make = [](DType dtype) {
    const auto [grad, factor] = operands<2>();
    return Result{grad * factor.astype(compute_type(dtype)), dtype};
  };
  MapList maps(kOp);
  for (const Tensor& grad : gradients)
    maps.add(cached_formula(make, grad.dtype()), {grad, factor.to(grad.device())}, {grad});
  maps.run();
  return norm;
}

void clip_grad_value_(const std::vector<Tensor>& parameters, double clip_value) {
  constexpr const char* kOp = "clip_grad_value_";
  check_limit(kOp, "clip_value", clip_value);
  const auto make = [](DType dtype) {
    const auto [grad, limit] = operands<2>();
    return Result{clip(grad, -limit, limit), dtype};
  };
  MapList maps(kOp);
  for (const Tensor& grad : gradients_of(kOp, parameters))
    maps.add(cached_formula(make, grad.dtype()), {grad, clip_value}, {grad});
  maps.run();
}

}  // namespace tenfuse::nn
