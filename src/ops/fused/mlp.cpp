// Two-layer blocks. In backward, the first layer's derivative is the epilogue of the GEMM that
// gives the gradient of the second layer's input.

#include "tenfuse/ops/mlp.hpp"

#include "expr/activation.hpp"
#include "ops/core/apply_gemm.hpp"
#include "ops/core/copy.hpp"
#include "ops/core/narrowed.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/fused/linear.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

constexpr const char* kGated = "gated_mlp";

void check_no_batch(const char* op, const char* name, const Tensor& weight) {
  if (weight.defined() && weight.ndim() > 2)
    fail<ShapeMismatch>(op, name, " is ", weight.shape(), "; it must have two axes");
}

/// A block takes no batch of weights, and no bias but a row.
LinearStep layer(const char* op, const char* name, const Tensor& x, const Tensor& weight,
                 const GemmOptions& terms = {}) {
  check_no_batch(op, name, weight);
  if (weight.defined() && weight.ndim() == 2 && terms.bias.defined())
    check_same_shape(op, "bias", terms.bias, {weight.shape()[0]});
  return {op, name, x, weight, terms};
}

/// [rows, features], if `value` has the rows of `x`. A gradient that is broadcast, as a sum's is,
/// is made dense for the kernels.
Tensor as_rows(const char* op, const char* name, const Tensor& value, const Tensor& x) {
  check_defined(op, {value, x});
  const Shape leading = x.shape().range(0, x.ndim() - 1);
  if (value.ndim() == 0 || value.shape().range(0, value.ndim() - 1) != leading)
    fail<ShapeMismatch>(op, name, " is ", value.shape(), ", and the input is ", x.shape());
  const Tensor rows = reshape(value, {leading.numel(), value.shape()[-1]});
  return rows.strides()[0] == 0 || rows.strides()[1] == 0 ? contiguous(rows) : rows;
}

steps::MlpForward run_mlp(const Tensor& x, const Tensor& w1, const Tensor& b1, const Tensor& w2,
                          const Tensor& b2, const ActivationFunction& activation,
                          const Tensor& residual, bool keep) {
  const auto [hidden, kept] =
      layer("mlp", "w1", x, w1, {.bias = b1, .activation = activation}).forward(keep);
  return {layer("mlp", "w2", hidden, w2, {.bias = b2, .residual = residual}).forward().output,
          hidden, kept};
}

void check_up(const Tensor& w_up, const Tensor& w_gate, const Tensor& x) {
  check_defined(kGated, {w_up});
  check_same_shape(kGated, "w_up", w_up, w_gate.shape());
  check_weight_dtype(kGated, "w_up", w_up, x);
}

constexpr int kUp = 0;
constexpr int kGate = 1;

/// The hidden activation, as the epilogue of the up projection, and with `keep` that projection
/// too.
ProgramCall gating(const Tensor& x, const Tensor& w_up, const Tensor& gate,
                   const ActivationFunction& activation, bool keep) {
  const auto make = [](const ActivationForm& form, DType dtype, bool keep) {
    const auto [up, gate] = operands<2>();
    Results results = {{activate(form, gate, dtype, kGate + 1) * up, dtype}};
    if (keep) results.push_back({up, dtype});
    return results;
  };
  std::vector<Operand> operands = {gate};
  operands.insert(operands.end(), activation.numbers().begin(), activation.numbers().end());
  return gemm_call(kGated, x, transposed_weight(kGated, "w_up", x, w_up),
                   cached_formula(make, activation.form(), gate.dtype(), keep), operands);
}

steps::GatedMlpForward run_gated(const Tensor& x, const Tensor& w_gate, const Tensor& w_up,
                                 const Tensor& w_down, const ActivationFunction& activation,
                                 const Tensor& residual, bool keep) {
  check_floating(kGated, x);
  check_no_batch(kGated, "w_gate", w_gate);
  const ProgramCall projection = gemm_call(
      kGated, x, transposed_weight(kGated, "w_gate", x, w_gate), conversion_to(x.dtype()), {});
  check_up(w_up, w_gate, x);
  const bool is_recorded = autograd::any_tracked({x, w_gate, w_up});
  const Tensor gate =
      is_recorded ? apply_call(projection)[0] : empty(projection.shape, {x.dtype(), x.device()});
  const ProgramCall call = gating(x, w_up, gate, activation, keep);
  const std::vector<Tensor> hidden =
      is_recorded ? apply_call(call) : forward_pair(projection, gate, call);
  return {layer(kGated, "w_down", hidden[0], w_down, {.residual = residual}).forward().output, gate,
          keep ? hidden.at(1) : Tensor()};
}

/// Fits a gradient to an input that the tape need not keep.
auto fitted_to(const Tensor& x) {
  return [shape = x.defined() ? x.shape() : Shape(), dtype = x.defined() ? x.dtype() : DType()](
             const Tensor& grad, bool wanted) {
    return wanted ? sum_to(grad, shape).astype(dtype) : Tensor();
  };
}

/// What forward kept is outside the graph. A backward that is itself recorded does without it, and
/// computes it again from the inputs.
Tensor unless_recording(const Tensor& kept) { return is_grad_enabled() ? Tensor() : kept; }

}  // namespace

namespace steps {

MlpForward mlp_forward(const Tensor& x, const Tensor& w1, const Tensor& b1, const Tensor& w2,
                       const Tensor& b2, const ActivationFunction& activation,
                       const Tensor& residual) {
  return run_mlp(x, w1, b1, w2, b2, activation, residual, true);
}

MlpGradients mlp_backward(const Tensor& grad, const Tensor& x, const Tensor& w1, const Tensor& b1,
                          const Tensor& w2, const Tensor& hidden, const Tensor& kept,
                          const ActivationFunction& activation, MlpWanted wanted) {
  const auto rows = [&](const char* name, const Tensor& value) {
    return as_rows("mlp", name, value, x);
  };
  const Tensor d_y = rows("grad", grad);
  const Tensor input = rows("the input", x);
  const LinearForward middle =
      hidden.defined()
          ? LinearForward{rows("hidden", hidden), kept.defined() ? rows("kept", kept) : kept}
          : layer("mlp", "w1", input, w1, {.bias = b1, .activation = activation}).forward(true);
  const LinearStep first =
      layer("mlp", "w1", input, w1,
            {.bias = bias_for_backward(b1, wanted.b1, x, w1), .activation = activation});
  const LinearGradients above =
      layer("mlp", "w2", middle.output, w2, {.bias = bias_for_backward({}, wanted.b2, x, w2)})
          .backward(d_y, {}, {false, wanted.w2, wanted.b2});
  const bool reads_hidden =
      !middle.kept.defined() && activation.named() && backward_reads_output(*activation.named());
  const LinearGradients below = first.backward({}, reads_hidden ? middle.output : middle.kept,
                                               {wanted.x, wanted.w1, wanted.b1}, {d_y, w2});
  return {below.x.defined() ? reshape(below.x, x.shape()) : Tensor(), below.weight, below.bias,
          above.weight, above.bias};
}

GatedMlpForward gated_mlp_forward(const Tensor& x, const Tensor& w_gate, const Tensor& w_up,
                                  const Tensor& w_down, const ActivationFunction& activation,
                                  const Tensor& residual) {
  return run_gated(x, w_gate, w_up, w_down, activation, residual, true);
}

GatedMlpGradients gated_mlp_backward(const Tensor& grad, const Tensor& x, const Tensor& w_gate,
                                     const Tensor& w_up, const Tensor& w_down, const Tensor& gate,
                                     const Tensor& up, const ActivationFunction& activation,
                                     GatedMlpWanted wanted) {
  const auto rows = [&](const char* name, const Tensor& value) {
    return as_rows(kGated, name, value, x);
  };
  check_floating(kGated, x);
  const Tensor d_y = rows("grad", grad);
  const Tensor input = rows("the input", x);
  const LinearStep gate_layer = layer(kGated, "w_gate", input, w_gate);
  check_up(w_up, w_gate, x);
  const ProgramCall call =
      gating(input, w_up, gate.defined() ? rows("gate", gate) : gate_layer.forward().output,
             activation, true);
  const Tensor up_values =
      gate.defined() ? rows("up", up) : layer(kGated, "w_up", input, w_up).forward().output;

  const Mask mask =
      bit(kUp, wanted.x) | bit(kGate, wanted.x || wanted.w_gate) | bit(call.b_index(), wanted.w_up);
  const Gradients d = backward(call, reading_second_result(call, bit(kGate)), {{}, up_values}, {},
                               mask, {.a = d_y, .b = w_down, .repeats_result = wanted.w_down});
  GatedMlpGradients gradients;
  if (wanted.w_up) gradients.w_up = matrix_transpose(d[call.b_index()]);
  if (wanted.w_down) {
    gradients.w_down =
        layer(kGated, "w_down", d.back(), w_down).backward(d_y, {}, {false, true, false}).weight;
  }
  const LinearGradients of_gate =
      gate_layer.backward(d[kGate], {}, {wanted.x, wanted.w_gate, false});
  gradients.w_gate = of_gate.weight;
  if (wanted.x) gradients.x = reshape(gemm(d[kUp], w_up, {.residual = of_gate.x}), x.shape());
  return gradients;
}

}  // namespace steps

namespace {

Tensor recorded_mlp(const Tensor& x, const Tensor& w1, const Tensor& b1, const Tensor& w2,
                    const Tensor& b2, const ActivationFunction& activation, const Tensor& residual,
                    bool recompute) {
  const std::vector<Tensor> inputs = {x, w1, b1, w2, b2, residual};
  if (autograd::any_tracked(inputs)) check_floating("mlp", x);
  const bool keep = autograd::any_tracked(inputs) && !recompute;
  const steps::MlpForward forward = [&] {
    const auto guard = no_grad();
    return run_mlp(x, w1, b1, w2, b2, activation, residual, keep);
  }();
  const auto gradient = [activation, as_b2 = fitted_to(b2),
                         as_residual = fitted_to(residual)](const Backward& backward) {
    const auto& [grads, saved, wants] = backward;
    const steps::MlpGradients d = steps::mlp_backward(
        grads[0], saved[0], saved[1], saved[2], saved[3], unless_recording(saved[4]), saved[5],
        activation, {wants[0], wants[1], wants[2], wants[3], wants[4]});
    return Gradients{d.x, d.w1, d.b1, d.w2, as_b2(d.b2, wants[4]), as_residual(grads[0], wants[5])};
  };
  return autograd::record("mlp", forward.output, inputs,
                          {x, w1, b1, w2, keep ? forward.hidden : Tensor(), forward.kept},
                          gradient);
}

Tensor recorded_gated_mlp(const Tensor& x, const Tensor& w_gate, const Tensor& w_up,
                          const Tensor& w_down, const ActivationFunction& activation,
                          const Tensor& residual, bool recompute) {
  const std::vector<Tensor> inputs = {x, w_gate, w_up, w_down, residual};
  const bool keep = autograd::any_tracked(inputs) && !recompute;
  const steps::GatedMlpForward forward = [&] {
    const auto guard = no_grad();
    return run_gated(x, w_gate, w_up, w_down, activation, residual, keep);
  }();
  const auto gradient = [activation, as_residual = fitted_to(residual)](const Backward& backward) {
    const auto& [grads, saved, wants] = backward;
    const steps::GatedMlpGradients d = steps::gated_mlp_backward(
        grads[0], saved[0], saved[1], saved[2], saved[3], unless_recording(saved[4]), saved[5],
        activation, {wants[0], wants[1], wants[2], wants[3]});
    return Gradients{d.x, d.w_gate, d.w_up, d.w_down, as_residual(grads[0], wants[4])};
  };
  return autograd::record(kGated, forward.output, inputs,
                          {x, w_gate, w_up, w_down, keep ? forward.gate : Tensor(), forward.up},
                          gradient);
}

}  // namespace

Tensor mlp(const Tensor& x, const Tensor& w1, const Tensor& b1, const Tensor& w2, const Tensor& b2,
           const ActivationFunction& activation, const Tensor& residual, bool recompute) {
  return recorded_mlp(x, narrowed(w1, x), b1, narrowed(w2, x), b2, activation, residual, recompute);
}

Tensor gated_mlp(const Tensor& x, const Tensor& w_gate, const Tensor& w_up, const Tensor& w_down,
                 const ActivationFunction& activation, const Tensor& residual, bool recompute) {
  return recorded_gated_mlp(x, narrowed(w_gate, x), narrowed(w_up, x), narrowed(w_down, x),
                            activation, residual, recompute);
}

}  // namespace tenfuse
