// The forward and backward steps that `tenfuse.torch` puts on PyTorch's tape. A forward step gives
// its results and then what it keeps; a backward step gives a gradient or None for each input.

#include "tenfuse/ops/layer_steps.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "bindings.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/matmul.hpp"
#include "tenfuse/ops/mlp.hpp"
#include "tenfuse/ops/norm.hpp"
#include "tenfuse/ops/norm_steps.hpp"
#include "tenfuse/ops/views.hpp"
#include "torch_bridge.hpp"

namespace tenfuse::python {
namespace {

using Tensors = std::vector<Tensor>;
using Gradients = std::vector<std::optional<Tensor>>;
using Flags = std::vector<bool>;

constexpr size_t kMostInputs = 6;
constexpr size_t kMostKept = 2;

/// A call of a native layer.
struct Step {
  /// The inputs. In backward, what was kept follows them.
  std::array<Tensor, kMostInputs + kMostKept> in;
  ActivationFunction activation;
  double eps = 0;
  Tensor grad;
  std::array<bool, kMostInputs> wants{};
};

using StepFunction = Tensors (*)(const Step&);

struct NativeLayer {
  const char* name;
  /// Such a layer has an activation, and a residual as its last input. A norm has an `eps`.
  bool is_dense;
  /// By the public function.
  StepFunction result;
  StepFunction forward;
  StepFunction backward;
};

Shape last_axis(const Tensor& x) {
  return x.defined() && x.ndim() > 0 ? Shape{x.shape()[-1]} : Shape();
}

constexpr NativeLayer kLinear{
    "linear", true,
    [](const Step& s) -> Tensors {
      return {linear(s.in[0], s.in[1], s.in[2], s.activation, s.in[3])};
    },
    [](const Step& s) -> Tensors {
      const auto y = steps::linear_forward(s.in[0], s.in[1], s.in[2], s.activation, s.in[3]);
      return {y.output, y.kept};
    },
    [](const Step& s) -> Tensors {
      const auto d = steps::linear_backward(s.grad, s.in[0], s.in[1], s.in[4], s.activation,
                                            {s.wants[0], s.wants[1], s.wants[2]}, s.in[2]);
      return {d.x, d.weight, d.bias};
    }};

constexpr NativeLayer kMlp{
    "mlp", true,
    [](const Step& s) -> Tensors {
      return {mlp(s.in[0], s.in[1], s.in[2], s.in[3], s.in[4], s.activation, s.in[5])};
    },
    [](const Step& s) -> Tensors {
      const auto y =
          steps::mlp_forward(s.in[0], s.in[1], s.in[2], s.in[3], s.in[4], s.activation, s.in[5]);
      return {y.output, y.hidden, y.kept};
    },
    [](const Step& s) -> Tensors {
      const auto d = steps::mlp_backward(
          s.grad, s.in[0], s.in[1], s.in[2], s.in[3], s.in[6], s.in[7], s.activation,
          {s.wants[0], s.wants[1], s.wants[2], s.wants[3], s.wants[4]});
      return {d.x, d.w1, d.b1, d.w2, d.b2};
    }};

constexpr NativeLayer kGatedMlp{
    "gated_mlp", true,
    [](const Step& s) -> Tensors {
      return {gated_mlp(s.in[0], s.in[1], s.in[2], s.in[3], s.activation, s.in[4])};
    },
    [](const Step& s) -> Tensors {
      const auto y =
          steps::gated_mlp_forward(s.in[0], s.in[1], s.in[2], s.in[3], s.activation, s.in[4]);
      return {y.output, y.gate, y.up};
    },
    [](const Step& s) -> Tensors {
      const auto d =
          steps::gated_mlp_backward(s.grad, s.in[0], s.in[1], s.in[2], s.in[3], s.in[5], s.in[6],
                                    s.activation, {s.wants[0], s.wants[1], s.wants[2], s.wants[3]});
      return {d.x, d.w_gate, d.w_up, d.w_down};
    }};

constexpr NativeLayer kRmsNorm{"rms_norm", false,
                               [](const Step& s) -> Tensors {
                                 return {rms_norm(s.in[0], last_axis(s.in[0]), s.in[1], s.eps)};
                               },
                               [](const Step& s) -> Tensors {
                                 const auto y = steps::rms_norm_forward(s.in[0], s.in[1], s.eps);
                                 return {y.output, y.statistics};
                               },
                               [](const Step& s) -> Tensors {
                                 const auto d = steps::rms_norm_backward(
                                     s.grad, s.in[0], s.in[1], s.in[2], {s.wants[0], s.wants[1]});
                                 return {d.x, d.weight};
                               }};

constexpr NativeLayer kLayerNorm{
    "layer_norm", false,
    [](const Step& s) -> Tensors {
      return {layer_norm(s.in[0], last_axis(s.in[0]), s.in[1], s.in[2], s.eps)};
    },
    [](const Step& s) -> Tensors {
      const auto y = steps::layer_norm_forward(s.in[0], s.in[1], s.in[2], s.eps);
      return {y.output, y.statistics};
    },
    [](const Step& s) -> Tensors {
      const auto d = steps::layer_norm_backward(s.grad, s.in[0], s.in[1], s.in[3],
                                                {s.wants[0], s.wants[1], s.wants[2]});
      return {d.x, d.weight, d.bias};
    }};

/// `x * cos + cat(-second half, first half) * sin`, or the transpose of that map. It is one kernel,
/// in the order of the memory of `x`, which the result has too.
Tensor turned(const Tensor& x, const Tensor& cos, const Tensor& sin, bool is_transposed) {
  static const auto* const turn = new Epilogue(
      [](Expr own, Expr other, Expr c, Expr s, Expr sign) { return own * c + other * (s * sign); });
  if (!x.defined() || x.ndim() == 0) throw ShapeMismatch("rope: the input has no axis");
  Shape order = x.shape();
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end() - 1,
                   [&](int64_t a, int64_t b) { return x.strides()[a] > x.strides()[b]; });
  const auto in_halves = [&](const Tensor& each) {
    const Tensor permuted = permute_dims(each, order);
    Shape shape = permuted.shape();
    shape[-1] /= 2;
    shape.insert(shape.size() - 1, 2);
    return reshape(permuted, shape);
  };
  const auto flipped = [&](const Tensor& each) { return is_transposed ? flip(each, -2) : each; };
  const Tensor halves = in_halves(x);
  const Tensor signs =
      reshape(arange(-1, 2, 2, {.dtype = x.dtype(), .device = x.device()}), {2, 1});
  const Tensor y = fused_map(*turn, halves, flip(halves, -2), in_halves(cos),
                             flipped(in_halves(sin)), flipped(signs));
  Shape shape = order;
  Shape inverse = order;
  for (int64_t axis = 0; axis < order.size(); ++axis) {
    shape[axis] = x.shape()[order[axis]];
    inverse[order[axis]] = axis;
  }
  return permute_dims(reshape(y, shape), inverse);
}

Tensors rope_forward(const Step& s) { return {turned(s.in[0], s.in[1], s.in[2], false)}; }

constexpr NativeLayer kRope{"rope", false, rope_forward, rope_forward,
                            [](const Step& s) -> Tensors {
                              return {turned(s.grad, s.in[1], s.in[2], true), {}, {}};
                            }};

const NativeLayer& layer_named(std::string_view name) {
  for (const NativeLayer* layer : {&kLinear, &kMlp, &kGatedMlp, &kRmsNorm, &kLayerNorm, &kRope}) {
    if (layer->name == name) return *layer;
  }
  throw InvalidArgument("tenfuse.torch: there is no native layer " + std::string(name));
}

/// Stands for a TorchCall where the tensors are tenfuse's already.
struct OwnCall {
  static Tensor borrow(nb::handle tensor) { return convert<Tensor>("tenfuse.torch", tensor); }
  static ExecutionContext context() { return current_context(); }
  static nb::object hand_over(Tensor x) { return nb::cast(std::move(x)); }
};

template <class Call>
Step step_of(Call& call, const NativeLayer& layer, nb::handle setting, const nb::tuple& values) {
  Step step;
  if (layer.is_dense) {
    step.activation = convert<ActivationFunction>(layer.name, setting);
  } else if (!setting.is_none()) {
    step.eps = convert<double>(layer.name, setting);
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].is_none()) step.in.at(i) = call.borrow(values[i]);
  }
  return step;
}

template <class Call>
nb::list forward(std::string_view name, nb::handle setting, bool keeps, const nb::args& inputs) {
  const NativeLayer& layer = layer_named(name);
  Call call;
  const Step step = step_of(call, layer, setting, inputs);
  const ScopedContext context(call.context());
  nb::list outputs;
  for (Tensor& x : without_gil([&] { return (keeps ? layer.forward : layer.result)(step); })) {
    if (x.defined()) outputs.append(call.hand_over(std::move(x)));
  }
  return outputs;
}

template <class Call>
nb::list backward(std::string_view name, nb::handle setting, nb::handle grad,
                  const nb::tuple& wanted, const nb::args& values) {
  const NativeLayer& layer = layer_named(name);
  Call call;
  Step step = step_of(call, layer, setting, values);
  step.grad = call.borrow(grad);
  for (size_t i = 0; i < wanted.size(); ++i) step.wants.at(i) = wanted[i].ptr() == Py_True;
  const ScopedContext context(call.context());
  nb::list gradients;
  for (Tensor& x : without_gil([&] { return layer.backward(step); }))
    gradients.append(x.defined() ? call.hand_over(std::move(x)) : nb::none());
  // PyTorch sums a residual's gradient to its shape, and converts it to its dtype.
  if (layer.is_dense) gradients.append(step.wants.at(gradients.size()) ? grad : nb::none());
  return gradients;
}

using Operands = Given<std::vector<Operand>>;
constexpr const char* kMatmul = "fused_matmul";

/// Also tells which results backward reads.
std::tuple<Tensors, Flags> epilogue_forward(const Epilogue& epilogue, Given<Tensor> a,
                                            Given<Tensor> b, Operands operands,
                                            const Flags& wanted) {
  const auto list = operands.as(kMatmul);
  const steps::FusedCall call{epilogue, a.as(kMatmul), b.as(kMatmul), list, wanted};
  const ReleasedGil released;
  auto [results, kept] = steps::fused_forward(call);
  results.insert(results.end(), kept.begin(), kept.end());
  return {results, steps::backward_reads_results(call)};
}

Gradients epilogue_backward(const Epilogue& epilogue, Given<Tensors> grads, Given<Tensor> a,
                            Given<Tensor> b, Operands operands, Given<Tensors> results,
                            Given<Tensors> kept, const Flags& wanted) {
  const auto list = operands.as(kMatmul);
  const steps::FusedCall call{epilogue, a.as(kMatmul), b.as(kMatmul), list, wanted};
  const steps::FusedForward forward{results.as(kMatmul), kept.as(kMatmul)};
  const Tensors given = grads.as(kMatmul);
  Gradients gradients;
  for (const Tensor& each :
       without_gil([&] { return steps::fused_backward(call, forward, given); }))
    gradients.push_back(if_defined(each));
  return gradients;
}

}  // namespace

void bind_layer_steps(nb::module_& module) {
  const auto define_steps = [&](const std::string& suffix, auto* forward_step,
                                auto* backward_step) {
    module.def(("_layer_forward" + suffix).c_str(), forward_step, "name"_a, "setting"_a.none(),
               "keeps"_a, "inputs"_a);
    module.def(("_layer_backward" + suffix).c_str(), backward_step, "name"_a, "setting"_a.none(),
               "grad"_a, "wanted"_a, "values"_a);
  };
  define_steps("", &forward<OwnCall>, &backward<OwnCall>);
  define_steps("_on_torch", &forward<TorchCall>, &backward<TorchCall>);
  module.def("_fused_forward", &epilogue_forward, "epilogue"_a, "a"_a.none(), "b"_a.none(),
             "operands"_a, "wanted"_a);
  module.def("_fused_backward", &epilogue_backward, "epilogue"_a, "grads"_a, "a"_a.none(),
             "b"_a.none(), "operands"_a, "results"_a, "kept"_a, "wanted"_a);
}

}  // namespace tenfuse::python
