// The fused loss. `_loss.py` traces its function.

#include "tenfuse/ops/linear_cross_entropy.hpp"

#include "bindings.hpp"
#include "epilogue.hpp"

namespace tenfuse::python {
namespace fused_loss {
namespace {

constexpr const char* kOp = "linear_cross_entropy";

using Options = LinearCrossEntropyOptions;
using Tensors = std::vector<Tensor>;
using Wanted = std::tuple<bool, bool, bool>;

/// From the tuple `_loss.Settings`.
Options options_of(const Tensors& inputs, nb::handle settings) {
  Options options{.bias = inputs.at(3),
                  .class_weight = inputs.at(4),
                  .reduction = convert<Reduction>(kOp, settings[0]),
                  .ignore_index = convert<int64_t>(kOp, settings[1]),
                  .label_smoothing = convert<double>(kOp, settings[2]),
                  .z_loss = convert<double>(kOp, settings[3]),
                  .chunk_rows = convert<int64_t>(kOp, settings[4])};
  const Traced traced = {convert<std::string>(kOp, settings[5]),
                         convert<std::vector<Scalar>>(kOp, settings[6])};
  if (!traced.text.empty()) options.logit_fn = [traced](const Expr& z) { return traced({&z, 1}); };
  return options;
}

std::array<bool, 3> as_array(const Wanted& wanted) {
  return {std::get<0>(wanted), std::get<1>(wanted), std::get<2>(wanted)};
}

// The inputs are x, weight, target, bias and class_weight.

Tensor loss(Given<Tensors> inputs, nb::handle settings) {
  const Tensors in = inputs.as(kOp);
  const Options options = options_of(in, settings);
  const ReleasedGil released;
  return linear_cross_entropy(in[0], in[1], in[2], options);
}

Tensors forward(Given<Tensors> inputs, nb::handle settings, const Wanted& wanted) {
  const Tensors in = inputs.as(kOp);
  const Options options = options_of(in, settings);
  const ReleasedGil released;
  return steps::linear_cross_entropy_forward(in[0], in[1], in[2], options, as_array(wanted));
}

std::vector<std::optional<Tensor>> backward(Given<Tensor> given_grad, Given<Tensors> inputs,
                                            nb::handle settings, Given<Tensors> given_kept,
                                            const Wanted& wanted) {
  const Tensor grad = given_grad.as(kOp);
  const Tensors in = inputs.as(kOp), kept = given_kept.as(kOp);
  const Options options = options_of(in, settings);
  const ReleasedGil released;
  const auto [x, weight, bias] = steps::linear_cross_entropy_backward(
      grad, in[0], in[1], in[2], options, kept, as_array(wanted));
  return {if_defined(x), if_defined(weight), if_defined(bias)};
}

}  // namespace
}  // namespace fused_loss

void bind_linear_cross_entropy(nb::module_& module) {
  module.def("_linear_cross_entropy", &fused_loss::loss, "inputs"_a, "settings"_a);
  module.def("_linear_cross_entropy_forward", &fused_loss::forward, "inputs"_a, "settings"_a,
             "wanted"_a);
  module.def("_linear_cross_entropy_backward", &fused_loss::backward, "grad"_a, "inputs"_a,
             "settings"_a, "kept"_a, "wanted"_a);
  module.attr("_MOST_KEPT_GRADIENT_BYTES") = steps::kMostKeptGradientBytes;
}

}  // namespace tenfuse::python
