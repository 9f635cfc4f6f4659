#include "tenfuse/ops/mlp.hpp"

#include "autograd/tape.hpp"
#include "ops/core/check.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/fused/layers.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

/// Fits a gradient to an input that the tape need not keep.
class InputForm {
 public:
  explicit InputForm(const Tensor& x) {
    if (!x.defined()) return;
    shape_ = x.shape();
    dtype_ = x.dtype();
  }

  Tensor fit(const Tensor& grad, bool wanted) const {
    return wanted ? sum_to(grad, shape_).astype(dtype_) : Tensor();
  }

 private:
  Shape shape_;
  DType dtype_{};
};

/// What forward kept is outside the graph. A backward that is itself recorded does without it, and
/// computes it again from the inputs.
Tensor unless_recording(const Tensor& kept) { return is_grad_enabled() ? Tensor() : kept; }

}  // namespace

Tensor mlp(const Tensor& x, const Tensor& w1, const Tensor& b1, const Tensor& w2, const Tensor& b2,
           Activation activation, const Tensor& residual, bool recompute) {
  const std::vector<Tensor> inputs = {x, w1, b1, w2, b2, residual};
  if (autograd::any_tracked(inputs)) check_floating("mlp", x);
  const bool keep = autograd::any_tracked(inputs) && !recompute;
  const steps::MlpForward forward = [&] {
    const auto guard = no_grad();
    return steps::mlp_forward(x, w1, b1, w2, b2, activation, residual, keep);
  }();
  const auto gradient = [activation, b1_form = InputForm(b1), b2_form = InputForm(b2),
                         residual_form = InputForm(residual)](const Backward& backward) {
    const auto& [grads, saved, wants] = backward;
    const steps::MlpGradients d = steps::mlp_backward(
        grads[0], saved[0], saved[1], saved[2], saved[3], unless_recording(saved[4]), saved[5],
        activation, {wants[0], wants[1], wants[2], wants[3], wants[4]});
    return Gradients{d.x,
                     d.w1,
                     b1_form.fit(d.b1, wants[2]),
                     d.w2,
                     b2_form.fit(d.b2, wants[4]),
                     residual_form.fit(grads[0], wants[5])};
  };
  return autograd::record("mlp", forward.output, inputs,
                          {x, w1, b1, w2, keep ? forward.hidden : Tensor(), forward.kept},
                          gradient);
}

Tensor gated_mlp(const Tensor& x, const Tensor& w_gate, const Tensor& w_up, const Tensor& w_down,
                 Activation activation, const Tensor& residual, bool recompute) {
  check_floating("gated_mlp", x);
  const std::vector<Tensor> inputs = {x, w_gate, w_up, w_down, residual};
  const bool keep = autograd::any_tracked(inputs) && !recompute;
  const steps::GatedMlpForward forward = [&] {
    const auto guard = no_grad();
    return steps::gated_mlp_forward(x, w_gate, w_up, w_down, activation, residual, keep);
  }();
  const auto gradient = [activation,
                         residual_form = InputForm(residual)](const Backward& backward) {
    const auto& [grads, saved, wants] = backward;
    const steps::GatedMlpGradients d = steps::gated_mlp_backward(
        grads[0], saved[0], saved[1], saved[2], saved[3], unless_recording(saved[4]), saved[5],
        activation, {wants[0], wants[1], wants[2], wants[3]});
    return Gradients{d.x, d.w_gate, d.w_up, d.w_down, residual_form.fit(grads[0], wants[4])};
  };
  return autograd::record("gated_mlp", forward.output, inputs,
                          {x, w_gate, w_up, w_down, keep ? forward.gate : Tensor(), forward.up},
                          gradient);
}

}  // namespace tenfuse
