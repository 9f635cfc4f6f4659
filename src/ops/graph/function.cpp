#include "tenfuse/ops/function.hpp"

#include <algorithm>
#include <set>

#include "autograd/tape.hpp"
#include "core/fork_safe_mutex.hpp"
#include "core/layout.hpp"
#include "ops/core/check.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/graph/callbacks.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse {
namespace {

using Tensors = Function::Tensors;

/// The tape refers to a name for as long as any graph lives.
const char* lasting(const std::string& name) {
  static auto* const names = new std::set<std::string>;
  static auto* const mutex = new ForkSafeMutex;
  const std::lock_guard lock(*mutex);
  return names->insert(name).first->c_str();
}

struct Kind {
  Shape shape;
  TensorOptions options;
};

std::vector<Kind> kinds_of(const Tensors& tensors) {
  std::vector<Kind> kinds;
  for (const Tensor& x : tensors)
    kinds.push_back(x.defined() ? Kind{x.shape(), {x.dtype(), x.device()}} : Kind{});
  return kinds;
}

Tensor fitted(const char* op, size_t index, const Tensor& grad, const Kind& input) {
  if (!broadcasts_to(input.shape, grad.shape())) {
    fail<ShapeMismatch>(op, "backward gave ", grad.shape(), " for input ", index, ", which is ",
                        input.shape);
  }
  if (grad.device() != input.options.device) {
    fail<DeviceMismatch>(op, "backward gave a gradient on ", grad.device(), " for input ", index,
                         ", which is on ", input.options.device);
  }
  return sum_to(grad, input.shape).astype(input.options.dtype.value());
}

struct Gradient {
  const char* op;
  Function::Backward function;
  std::vector<Kind> inputs;
  std::vector<Kind> outputs;

  autograd::Gradients operator()(const autograd::Backward& backward) const {
    Tensors grads(backward.grads.begin(), backward.grads.end());
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!grads[i].defined()) grads[i] = zeros(outputs[i].shape, outputs[i].options);
    }
    Tensors results =
        function({{backward.saved.begin(), backward.saved.end()}, backward.wants, {}}, grads);
    if (results.size() != inputs.size()) {
      fail<InvalidArgument>(op, "backward gave ", results.size(), " gradients for ", inputs.size(),
                            " inputs");
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const bool counts = backward.wants[i] && results[i].defined();
      results[i] = counts ? fitted(op, i, results[i], inputs[i]) : Tensor();
    }
    return results;
  }
};

size_t place_among(const Tensors& tensors, const Tensor& x) {
  const auto is_x = [&](const Tensor& other) {
    return x.defined() && other.defined() && &other.state() == &x.state();
  };
  return std::ranges::find_if(tensors, is_x) - tensors.begin();
}

}  // namespace

const Function::Backward* backward_of(const autograd::Node& node) {
  const auto* gradient = node.function().target<Gradient>();
  return gradient != nullptr ? &gradient->function : nullptr;
}

Function::Function(const std::string& name, Forward forward, Backward backward)
    : name_(lasting(name)), forward_(std::move(forward)), backward_(std::move(backward)) {
  if (forward_ == nullptr || backward_ == nullptr) {
    fail<InvalidArgument>(name, "both a forward and a backward are needed");
  }
}

Tensors Function::apply(const Tensors& inputs) const {
  FunctionContext context;
  std::vector<uint64_t> versions;
  for (const Tensor& input : inputs) {
    context.needs_input_grad.push_back(autograd::is_tracked(input));
    versions.push_back(input.defined() ? input.storage()->version() : 0);
  }
  const Tensors given = [&] {
    const auto guard = no_grad();
    return forward_(context, inputs);
  }();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (autograd::is_tracked(inputs[i]) && inputs[i].storage()->version() != versions[i]) {
      fail<InvalidArgument>(name_, "forward changed input ", i, " in place; change a clone");
    }
  }

  // New handles, since forward may have returned an input, or one tensor twice.
  Tensors outputs;
  Tensors differentiable;
  for (const Tensor& result : given) {
    if (!result.defined()) fail<InvalidArgument>(name_, "forward gave an undefined tensor");
    const bool is_constant = !is_floating(result.dtype()) ||
                             std::ranges::count(context.non_differentiable, std::ssize(outputs));
    outputs.push_back(result.detach());
    differentiable.push_back(is_constant ? Tensor() : outputs.back());
  }
  if (!autograd::any_tracked(inputs)) return outputs;
  for (Tensor& saved : context.saved_tensors) {
    const size_t output = place_among(given, saved);
    if (output < given.size() && place_among(inputs, saved) == inputs.size())
      saved = outputs[output];
  }
  autograd::record_node(name_, differentiable, inputs, context.saved_tensors,
                        Gradient{name_, backward_, kinds_of(inputs), kinds_of(outputs)});
  return outputs;
}

}  // namespace tenfuse
