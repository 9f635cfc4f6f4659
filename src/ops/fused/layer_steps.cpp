#include "expr/op_table.hpp"
#include "ops/core/apply_gemm.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/fused/builtin_epilogue.hpp"
#include "ops/fused/layers.hpp"
#include "ops/fused/weight.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::steps {
namespace {

/// One layer's parameters, and the names that its errors give.
struct Layer {
  const char* op;
  const char* name;
  Tensor weight;
  Tensor bias{};
};

Tensor factor_for(const Tensor& x, const Layer& layer) {
  Tensor factor = weight_as_factor(layer.op, layer.name, x, layer.weight);
  if (factor.ndim() != 2) {
    fail<ShapeMismatch>(layer.op, layer.name, " is ", layer.weight.shape(),
                        "; it must have two axes");
  }
  if (layer.bias.defined()) check_same_shape(layer.op, "bias", layer.bias, {factor.shape()[1]});
  return factor;
}

LinearForward forward(const Tensor& x, const Layer& layer, Activation activation = Activation::None,
                      const Tensor& residual = {}, bool keep = false) {
  keep &=
      activation != Activation::None && (residual.defined() || !gradient_reads_result(activation));
  const Tensor factor = factor_for(x, layer);
  const BuiltinEpilogue epilogue(
      layer.op, x, factor, {.bias = layer.bias, .activation = activation, .residual = residual},
      keep);
  const std::vector<Tensor> results =
      apply_gemm(layer.op, x, factor, *epilogue.formula, epilogue.operands);
  return {results[0], keep ? results[1] : Tensor()};
}

/// [rows, features]. A gradient that is broadcast, as a sum's is, is made dense for the kernels.
Tensor as_rows(const Tensor& x) {
  const Tensor rows = reshape(x, {x.shape().range(0, x.ndim() - 1).numel(), x.shape()[-1]});
  return rows.strides()[0] == 0 || rows.strides()[1] == 0 ? contiguous(rows) : rows;
}

/// Checks that `value` could be a result of the layer for the rows of `x`.
void check_result(const char* name, const Tensor& value, const Tensor& x, const Layer& layer) {
  check_defined(layer.op, {value, x, layer.weight});
  if (x.ndim() == 0 || layer.weight.ndim() != 2) {
    fail<ShapeMismatch>(layer.op, "the input is ", x.shape(), " and ", layer.name, " is ",
                        layer.weight.shape(), "; they need one axis and two");
  }
  Shape shape = x.shape();
  shape[-1] = layer.weight.shape()[0];
  check_same_shape(layer.op, name, value, shape);
}

/// The input's and the weight's gradients, from the rows of the pre-activation's.
LinearGradients through_product(const Tensor& d_z, const Tensor& x, const Layer& layer,
                                LinearWanted wanted) {
  const auto [d_x, d_factor] =
      product_gradients(d_z, as_rows(x), factor_for(x, layer), wanted.x, wanted.weight);
  return {wanted.x ? reshape(d_x, x.shape()) : d_x,
          wanted.weight ? matrix_transpose(d_factor) : d_factor,
          {}};
}

Tensor column_sums(const Tensor& rows) { return sum_to(rows, {rows.shape()[1]}); }

/// The gate, and with it the up projection and the hidden activation from one kernel.
struct Gating {
  Tensor gate;
  Tensor up;
  Tensor hidden;
};

Gating gate(const Tensor& x, const Tensor& w_gate, const Tensor& w_up, Activation activation,
            bool keep) {
  const auto make = [](Activation activation, bool keep) {
    const auto [up, gate] = operands<2>();
    const Expr hidden = activate(activation, gate) * up;
    return keep ? Results{{hidden}, {up}} : Results{{hidden}};
  };
  const Tensor gate = forward(x, {"gated_mlp", "w_gate", w_gate}).output;
  const Tensor factor = factor_for(x, {"gated_mlp", "w_up", w_up});
  check_same_shape("gated_mlp", "w_up", w_up, w_gate.shape());
  const std::vector<Tensor> results =
      apply_gemm("gated_mlp", x, factor, cached_formula(make, activation, keep), {gate});
  return {gate, keep ? results[1] : Tensor(), results[0]};
}

/// From the hidden activation's gradient: the gate's, the up projection's, and the activation
/// itself.
Results gating_gradients(Activation activation) {
  const auto [d_hidden, gate, up] = operands<3>();
  const Expr opened = activate(activation, gate);
  return {{activation_gradient(activation, d_hidden * up, gate, opened)},
          {d_hidden * opened},
          {opened * up}};
}

}  // namespace

bool backward_reads_output(Activation activation) { return gradient_reads_result(activation); }

LinearForward linear_forward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                             Activation activation, const Tensor& residual) {
  return forward(x, {"linear", "weight", weight, bias}, activation, residual, true);
}

LinearGradients linear_backward(const Tensor& grad, const Tensor& x, const Tensor& weight,
                                const Tensor& kept, Activation activation, LinearWanted wanted) {
  const Layer layer{"linear", "weight", weight};
  check_result("grad", grad, x, layer);
  std::vector<Tensor> d_z = {as_rows(grad)};
  if (activation != Activation::None) {
    check_result("kept", kept, x, layer);
    d_z = apply_map("linear", activation_gradient_formula(activation, grad.dtype(), wanted.bias),
                    {d_z[0], as_rows(kept)});
  } else if (wanted.bias) {
    d_z.push_back(column_sums(d_z[0]));
  }
  LinearGradients gradients = through_product(d_z[0], x, layer, wanted);
  if (wanted.bias) gradients.bias = d_z[1];
  return gradients;
}

MlpForward mlp_forward(const Tensor& x, const Tensor& w1, const Tensor& b1, const Tensor& w2,
                       const Tensor& b2, Activation activation, const Tensor& residual, bool keep) {
  const auto [hidden, kept] = forward(x, {"mlp", "w1", w1, b1}, activation, {}, keep);
  return {forward(hidden, {"mlp", "w2", w2, b2}, Activation::None, residual).output, hidden, kept};
}

MlpForward mlp_forward(const Tensor& x, const Tensor& w1, const Tensor& b1, const Tensor& w2,
                       const Tensor& b2, Activation activation, const Tensor& residual) {
  return mlp_forward(x, w1, b1, w2, b2, activation, residual, true);
}

MlpGradients mlp_backward(const Tensor& grad, const Tensor& x, const Tensor& w1, const Tensor& b1,
                          const Tensor& w2, const Tensor& hidden, const Tensor& kept,
                          Activation activation, MlpWanted wanted) {
  const Layer first{"mlp", "w1", w1, b1};
  const Layer second{"mlp", "w2", w2};
  check_result("grad", grad, x, second);
  const LinearForward middle =
      hidden.defined() ? LinearForward{hidden, kept} : forward(x, first, activation, {}, true);
  check_result("hidden", middle.output, x, first);
  const Tensor d_y = as_rows(grad);

  MlpGradients gradients;
  if (wanted.b2) gradients.b2 = column_sums(d_y);
  gradients.w2 =
      through_product(d_y, middle.output, second, {.x = false, .weight = wanted.w2}).weight;
  if (!wanted.x && !wanted.w1 && !wanted.b1) return gradients;

  const bool reads_kept = activation != Activation::None && !gradient_reads_result(activation);
  const Tensor& read = reads_kept ? middle.kept : middle.output;
  check_result("kept", read, x, first);
  const std::vector<Tensor> d_z =
      apply_gemm("mlp", d_y, w2, activation_gradient_formula(activation, grad.dtype(), wanted.b1),
                 {as_rows(read)});
  if (wanted.b1) gradients.b1 = d_z[1];
  const LinearGradients below =
      through_product(d_z[0], x, first, {.x = wanted.x, .weight = wanted.w1});
  gradients.x = below.x;
  gradients.w1 = below.weight;
  return gradients;
}

GatedMlpForward gated_mlp_forward(const Tensor& x, const Tensor& w_gate, const Tensor& w_up,
                                  const Tensor& w_down, Activation activation,
                                  const Tensor& residual, bool keep) {
  const Gating gating = gate(x, w_gate, w_up, activation, keep);
  return {
      forward(gating.hidden, {"gated_mlp", "w_down", w_down}, Activation::None, residual).output,
      gating.gate, gating.up};
}

GatedMlpForward gated_mlp_forward(const Tensor& x, const Tensor& w_gate, const Tensor& w_up,
                                  const Tensor& w_down, Activation activation,
                                  const Tensor& residual) {
  return gated_mlp_forward(x, w_gate, w_up, w_down, activation, residual, true);
}

GatedMlpGradients gated_mlp_backward(const Tensor& grad, const Tensor& x, const Tensor& w_gate,
                                     const Tensor& w_up, const Tensor& w_down, const Tensor& gate,
                                     const Tensor& up, Activation activation,
                                     GatedMlpWanted wanted) {
  const Layer gate_layer{"gated_mlp", "w_gate", w_gate};
  const Layer up_layer{"gated_mlp", "w_up", w_up};
  const Layer down_layer{"gated_mlp", "w_down", w_down};
  check_result("grad", grad, x, down_layer);
  const Tensor gate_values = gate.defined() ? gate : forward(x, gate_layer).output;
  const Tensor up_values = gate.defined() ? up : forward(x, up_layer).output;
  check_result("gate", gate_values, x, gate_layer);
  check_result("up", up_values, x, up_layer);

  const Tensor d_y = as_rows(grad);
  const Formula& formula =
      cached_formula([](Activation kind) { return gating_gradients(kind); }, activation);
  const std::vector<Tensor> results =
      apply_gemm("gated_mlp", d_y, w_down, formula, {as_rows(gate_values), as_rows(up_values)});
  const Tensor& d_gate = results[0];
  const Tensor& d_up = results[1];
  return {
      .x = wanted.x ? reshape(gemm(d_up, w_up, {.residual = matmul(d_gate, w_gate)}), x.shape())
                    : Tensor(),
      .w_gate =
          through_product(d_gate, x, gate_layer, {.x = false, .weight = wanted.w_gate}).weight,
      .w_up = through_product(d_up, x, up_layer, {.x = false, .weight = wanted.w_up}).weight,
      .w_down = through_product(d_y, results[2], down_layer, {.x = false, .weight = wanted.w_down})
                    .weight,
  };
}

}  // namespace tenfuse::steps
