#include <limits>

#include "expr/activation.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/fused/experts/groups.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/experts.hpp"
#include "tenfuse/ops/experts_steps.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace grouped {
namespace {

constexpr const char* kOp = "grouped_linear";
constexpr int64_t kMostRows = std::numeric_limits<int32_t>::max();
/// A column of ones is this wide, so that its rows are aligned.
constexpr int64_t kOnes = 8;

enum Input : uint8_t { X, Weight, Offsets, Bias, Count };

void validate(std::span<const Tensor> in) {
  if (in.size() != Count) fail<InvalidArgument>(kOp, "it takes four tensors");
  check_defined(kOp, {in[X], in[Weight], in[Offsets]});
  check_floating(kOp, in[X]);
  common_device(kOp, {in[X], in[Weight], in[Offsets], in[Bias]});
  const Shape &x = in[X].shape(), &weight = in[Weight].shape();
  if (x.size() != 2 || weight.size() != 3 || weight[2] != x[1] || weight[0] == 0) {
    fail<ShapeMismatch>(kOp, "x is ", x, " and weight ", weight,
                        "; they must be [rows, K] and [groups, N, K], with at least one group");
  }
  if (x[0] > kMostRows) fail<InvalidArgument>(kOp, "x has more than ", kMostRows, " rows");
  check_weight_dtype(kOp, "weight", in[Weight], in[X]);
  check_index_dtype(kOp, "offsets", in[Offsets]);
  check_same_shape(kOp, "offsets", in[Offsets], {weight[0]});
  if (!in[Bias].defined()) return;
  check_floating(kOp, in[Bias]);
  check_same_shape(kOp, "bias", in[Bias], weight.range(0, 2));
}

void check_offsets(const Tensor& offsets, int64_t rows) {
  const Formula& first_fault = cached_formula([] {
    const auto [begin, end, rows] = operands<3>();
    const auto is_outside = [&rows = rows](const Expr& x) { return (x < 0) | (x > rows); };
    return where(is_outside(begin), begin, where(is_outside(end), end, end - begin));
  });
  const int64_t count = offsets.size();
  check_indices("grouped_linear: offsets must not fall or pass the rows; an end or a group's size",
                count == 1 ? offsets
                           : apply_map(kOp, first_fault,
                                       {slice(offsets, 0, 0, count - 1),
                                        slice(offsets, 0, 1, count), rows})[0],
                rows + 1);
}

Groups groups_of(const Tensor& offsets) {
  if (offsets.dtype() == DType::Int32 && offsets.is_contiguous()) return {kOp, offsets};
  const auto narrow = [] { return Result{Expr::operand(0), DType::Int32}; };
  return {kOp, apply_map(kOp, cached_formula(narrow), {offsets})[0]};
}

/// With `keep`, what the activation is given is a second result.
std::vector<Tensor> run(std::span<const Tensor> in, const ActivationFunction& activation,
                        bool keep) {
  validate(in);
  const auto guard = no_grad();
  check_offsets(in[Offsets], in[X].shape()[0]);
  const auto make = [](const ActivationForm& form, DType dtype, bool has_bias, bool keep) {
    const auto [acc, bias] = operands<2>();
    const Expr z = has_bias ? acc + bias : acc;
    Results results = {{activate(form, z, dtype, 2), dtype}};
    if (keep) results.push_back({z, dtype});
    return results;
  };
  const Tensor bias = in[Bias].defined() ? expand_dims(in[Bias], 1) : Tensor();
  return groups_of(in[Offsets])
      .gemm(in[X], matrix_transpose(in[Weight]),
            cached_formula(make, activation.form(), in[X].dtype(), bias.defined(),
                           keep && activation != Activation::None),
            with_numbers({bias}, activation));
}

Tensor ones_like_rows(const Tensor& x) {
  return ones({x.shape()[0], kOnes}, {.dtype = x.dtype(), .device = x.device()});
}

Tensor recorded_preactivation(const Groups& groups, std::span<const Tensor> in) {
  Tensor bias_rows;
  if (in[Bias].defined()) {
    bias_rows = groups.matmul(slice(ones_like_rows(in[X]), 1, 0, 1),
                              expand_dims(in[Bias].astype(in[X].dtype()), 1));
  }
  return groups.matmul(in[X], matrix_transpose(in[Weight]), bias_rows);
}

std::vector<Tensor> gradients(const Tensor& grad, std::span<const Tensor> inputs,
                              std::span<const Tensor> kept, const ActivationFunction& activation,
                              const std::vector<bool>& wanted) {
  validate(inputs);
  const Tensor &x = inputs[X], &weight = inputs[Weight];
  const Tensor like = broadcast_to(empty({}, {.dtype = x.dtype(), .device = x.device()}),
                                   {x.shape()[0], weight.shape()[1]});
  check_alike(kOp, "grad", grad, like);
  const Groups groups = groups_of(inputs[Offsets]);
  Tensor d_z = grad;
  if (activation != Activation::None) {
    const auto make = [](const ActivationForm& form, DType dtype) {
      return Result{activate(form, Expr::operand(0), dtype, 1), dtype};
    };
    const Tensor z = kept.empty() ? recorded_preactivation(groups, inputs) : kept[0];
    check_alike(kOp, "the kept tensor", z, like);
    d_z = map_gradients(kOp, cached_formula(make, activation.form(), x.dtype()),
                        with_numbers({z}, activation), grad, bit(0))[0];
    if (!d_z.defined()) d_z = zeros(z.shape(), {.dtype = z.dtype(), .device = z.device()});
  }
  std::vector<Tensor> d(Count);
  if (wanted.at(X)) d[X] = groups.matmul(d_z, weight);
  if (wanted.at(Weight)) d[Weight] = groups.wgrad(d_z, x, x.dtype());
  if (wanted.at(Bias)) {
    const Tensor sums = groups.wgrad(ones_like_rows(x), d_z, inputs[Bias].dtype());
    d[Bias] = squeeze(slice(sums, 1, 0, 1), 1);
  }
  return d;
}

}  // namespace
}  // namespace grouped

std::vector<Tensor> steps::grouped_linear_forward(std::span<const Tensor> inputs,
                                                  const ActivationFunction& activation) {
  return grouped::run(inputs, activation, true);
}

std::vector<Tensor> steps::grouped_linear_backward(const Tensor& grad,
                                                   std::span<const Tensor> inputs,
                                                   std::span<const Tensor> kept,
                                                   const ActivationFunction& activation,
                                                   const std::vector<bool>& wanted) {
  return grouped::gradients(grad, inputs, kept, activation, wanted);
}

Tensor grouped_linear(const Tensor& x, const Tensor& weight, const Tensor& offsets,
                      const Tensor& bias, const ActivationFunction& activation) {
  const std::vector<Tensor> inputs = {x, weight, offsets, bias};
  return record_step(grouped::kOp, inputs,
                     grouped::run(inputs, activation, autograd::any_tracked(inputs)), activation,
                     steps::grouped_linear_backward);
}

}  // namespace tenfuse
