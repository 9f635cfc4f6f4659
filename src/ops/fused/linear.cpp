#include "ops/fused/linear.hpp"

#include "expr/op_table.hpp"
#include "ops/core/apply_gemm.hpp"
#include "ops/fused/builtin_epilogue.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {

Tensor transposed_weight(const char* op, const char* name, const Tensor& x, const Tensor& weight) {
  check_defined(op, {x, weight});
  if (x.ndim() == 0) fail<ShapeMismatch>(op, "the input is []; it needs at least one axis");
  if (weight.ndim() < 2 || weight.shape()[-1] != x.shape()[-1]) {
    fail<ShapeMismatch>(op, "the input is ", x.shape(), ", ", name, " is ", weight.shape(), "; ",
                        name, " must be [out_features, ", x.shape()[-1], "]");
  }
  return matrix_transpose(weight);
}

LinearStep::LinearStep(const char* op, const char* name, const Tensor& x, const Tensor& weight,
                       const GemmOptions& terms)
    : call_(builtin_call(op, x, transposed_weight(op, name, x, weight), terms)) {
  if (!terms.activation.named()) keeping_.emplace(builtin_call(op, x, call_.b, terms, true));
}

steps::LinearForward LinearStep::forward(bool keep) const {
  const std::vector<Tensor> outputs =
      keep && keeping_ ? apply_call(*keeping_) : apply_call(call_, bit(call_.a_index(), keep));
  return {outputs[0], keep && outputs.size() > 1 ? outputs[1] : Tensor()};
}

steps::LinearGradients LinearStep::backward(const Tensor& grad, const Tensor& kept,
                                            steps::LinearWanted wanted,
                                            const BackwardGemm& gemm) const {
  const int x = call_.a_index();
  const int weight = call_.b_index();
  const Mask mask =
      bit(x, wanted.x) | bit(weight, wanted.weight) | bit(BuiltinEpilogue::Bias, wanted.bias);
  const SavedForBackward plan = keeping_ ? reading_second_result(*keeping_) : call_.plan(mask);
  std::vector<Tensor> outputs(plan.forward.outputs().size());
  if (plan.outputs != 0) outputs.back() = kept;
  const autograd::Gradients d =
      tenfuse::backward(keeping_ ? *keeping_ : call_, plan, std::move(outputs), {grad}, mask, gemm);
  return {d[x], d[weight].defined() ? matrix_transpose(d[weight]) : Tensor(),
          d[BuiltinEpilogue::Bias]};
}

SavedForBackward reading_second_result(const ProgramCall& call, Mask operands) {
  return {
      .forward = call.program, .differentiable = bit(0), .operands = operands, .outputs = bit(1)};
}

Tensor bias_for_backward(const Tensor& bias, bool wanted, const Tensor& x, const Tensor& weight) {
  if (bias.defined() || !wanted || !x.defined() || !weight.defined() || weight.ndim() < 2)
    return bias;
  auto none =
      std::make_shared<Storage>(x.device(), nullptr, sizeof(double), Storage::Kind::Borrowed);
  return {std::move(none), matmul_dtype(x.dtype()), {weight.shape()[-2]}, {0}};
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ActivationFunction& activation, const Tensor& residual) {
  if (weight.defined() && weight.ndim() == 1) {
    const auto column = [](const Tensor& term) {
      return term.defined() ? expand_dims(term, -1) : term;
    };
    // A bias of [1] is that of the one feature, also where the result has no axis.
    const bool is_single = bias.defined() && bias.shape() == Shape{1};
    return squeeze(linear(x, expand_dims(weight, 0), is_single ? bias : column(bias), activation,
                          column(residual)),
                   -1);
  }
  const GemmOptions terms{.bias = bias, .activation = activation, .residual = residual};
  return LinearStep("linear", "weight", x, weight, terms).forward().output;
}

bool steps::backward_reads_output(Activation activation) {
  return gradient_reads_result(activation);
}

steps::LinearForward steps::linear_forward(const Tensor& x, const Tensor& weight,
                                           const Tensor& bias, const ActivationFunction& activation,
                                           const Tensor& residual) {
  const GemmOptions terms{.bias = bias, .activation = activation, .residual = residual};
  return LinearStep("linear", "weight", x, weight, terms).forward(true);
}

steps::LinearGradients steps::linear_backward(const Tensor& grad, const Tensor& x,
                                              const Tensor& weight, const Tensor& kept,
                                              const ActivationFunction& activation,
                                              LinearWanted wanted, const Tensor& bias) {
  check_defined("linear", {grad});
  const GemmOptions terms{.bias = bias_for_backward(bias, wanted.bias, x, weight),
                          .activation = activation};
  return LinearStep("linear", "weight", x, weight, terms).backward(grad, kept, wanted);
}

}  // namespace tenfuse
