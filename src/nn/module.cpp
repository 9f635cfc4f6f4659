#include "tenfuse/nn/module.hpp"

#include <algorithm>
#include <set>

#include "autograd/leaf.hpp"
#include "core/tensor_lock.hpp"
#include "core/tensor_state.hpp"
#include "nn/state_dict.hpp"
#include "ops/core/check.hpp"
#include "tenfuse/quantized.hpp"

namespace tenfuse::nn {
namespace {

std::vector<Tensor> each_once(const NamedTensors& named) {
  std::vector<Tensor> unique;
  std::set<const detail::TensorState*> seen;
  for (const auto& [key, tensor] : named) {
    if (seen.insert(&tensor.state()).second) unique.push_back(tensor);
  }
  return unique;
}

void append_under(const std::string& prefix, const NamedTensors& inner, NamedTensors& all) {
  for (const auto& [key, tensor] : inner) all.emplace_back(concat(prefix, '.', key), tensor);
}

/// Makes each parameter and buffer what `convert` gives for it. Nothing changes if that throws.
template <class Convert>
void replace_tensors(const Module& module, const Convert& convert) {
  std::vector<Tensor> tensors = module.parameters();
  for (const Tensor& buffer : module.buffers()) tensors.push_back(buffer);
  std::vector<std::pair<Tensor, Tensor>> changes;
  binding::while_tensors_are_unused([&] {
    for (const Tensor& tensor : tensors) {
      const Tensor converted = convert(tensor.detach());
      if (converted.storage() == tensor.storage()) continue;
      converted.set_requires_grad(tensor.requires_grad() && tensor.is_leaf());
      if (tensor.grad().defined()) converted.set_grad(convert(tensor.grad()));
      changes.emplace_back(tensor, converted);
    }
    // A new leaf too, so that a graph from before cannot deliver a gradient of the old kind.
    for (const auto& [tensor, converted] : changes) autograd::replace_leaf(tensor, converted);
  });
}

}  // namespace

struct Module::State {
  NamedTensors parameters;
  NamedTensors persistent_buffers;
  NamedTensors other_buffers;
  std::vector<std::string> child_names;
  std::vector<std::shared_ptr<Module>> children;
  std::set<std::string> names;
  bool training = true;

  void claim(const char* op, const std::string& name) {
    if (name.empty() || !names.insert(name).second) {
      fail<InvalidArgument>(op, "the name \"", name, "\" is empty or taken");
    }
  }

  bool reaches(const State& other) const {
    return this == &other || std::ranges::any_of(children, [&](const auto& child) {
             return child->state_->reaches(other);
           });
  }

  NamedTensors buffers(bool only_persistent) const {
    NamedTensors all = persistent_buffers;
    if (!only_persistent) all.insert(all.end(), other_buffers.begin(), other_buffers.end());
    for (size_t i = 0; i < children.size(); ++i)
      append_under(child_names[i], children[i]->state_->buffers(only_persistent), all);
    return all;
  }
};

Module::Module() : state_(std::make_shared<State>()) {}

Tensor Module::operator()(const Tensor& x) const {
  const UsingTensors in_use;
  return forward(x);
}

Tensor Module::forward(const Tensor& /*x*/) const {
  fail<NotImplemented>("forward", "this module has no forward of one tensor");
}

std::optional<Tensor> Module::forward_fused(const Tensor& /*x*/, Activation /*activation*/) const {
  return std::nullopt;
}

Tensor Module::register_parameter(std::string name, const Tensor& parameter) {
  if (!parameter.defined()) return parameter;
  if (!is_floating(parameter.dtype()) || !parameter.is_leaf()) {
    fail<InvalidArgument>("register_parameter", '"', name,
                          "\" is not a floating-point leaf; make one with nn::Parameter");
  }
  state_->claim("register_parameter", name);
  state_->parameters.emplace_back(std::move(name),
                                  parameter.set_requires_grad(!is_quantized(parameter)));
  binding::mark_module_state(parameter);
  return parameter;
}

Tensor Module::register_buffer(std::string name, const Tensor& buffer, bool persistent) {
  if (!buffer.defined()) return buffer;
  state_->claim("register_buffer", name);
  binding::mark_module_state(buffer);
  (persistent ? state_->persistent_buffers : state_->other_buffers)
      .emplace_back(std::move(name), buffer);
  return buffer;
}

std::shared_ptr<Module> Module::register_module(std::string name, std::shared_ptr<Module> child) {
  if (child == nullptr || child->state_->reaches(*state_)) {
    fail<InvalidArgument>("register_module", '"', name,
                          "\" is null, or would make a module contain itself");
  }
  state_->claim("register_module", name);
  state_->child_names.push_back(std::move(name));
  return state_->children.emplace_back(std::move(child));
}

NamedTensors Module::named_parameters() const {
  NamedTensors all = state_->parameters;
  for (const auto& [name, child] : named_children())
    append_under(name, child->named_parameters(), all);
  return all;
}

std::vector<Tensor> Module::parameters() const { return each_once(named_parameters()); }
NamedTensors Module::named_buffers() const { return state_->buffers(false); }
std::vector<Tensor> Module::buffers() const { return each_once(named_buffers()); }
const std::vector<std::shared_ptr<Module>>& Module::children() const { return state_->children; }

NamedModules Module::named_children() const {
  NamedModules named;
  for (size_t i = 0; i < children().size(); ++i)
    named.emplace_back(state_->child_names[i], children()[i]);
  return named;
}

bool Module::training() const { return state_->training; }

void Module::train(bool mode) const {
  state_->training = mode;
  for (const std::shared_ptr<Module>& child : children()) child->train(mode);
}

void Module::zero_grad() const {
  const UsingTensors in_use;
  for (const Tensor& parameter : parameters()) parameter.set_grad({});
}

void Module::set_requires_grad(bool value) const {
  for (const Tensor& parameter : parameters())
    parameter.set_requires_grad(value && !is_quantized(parameter));
}

void Module::to(Device device) const {
  replace_tensors(*this, [&](const Tensor& x) { return x.to(device); });
}

void Module::to(DType dtype) const {
  if (!is_floating(dtype)) {
    fail<DTypeMismatch>("to", "the dtype is ", dtype, "; a module takes a floating one");
  }
  replace_tensors(*this,
                  [&](const Tensor& x) { return is_floating(x.dtype()) ? x.astype(dtype) : x; });
}

StateDict Module::state_dict() const {
  const UsingTensors in_use;
  StateDict state;
  for (const auto& [key, parameter] : named_parameters()) state.emplace(key, parameter.detach());
  for (const auto& [key, buffer] : state_->buffers(true)) state.emplace(key, buffer.detach());
  return state;
}

IncompatibleKeys Module::load_state_dict(const StateDict& state, bool strict) const {
  StateDict own = state_dict(), given = state;
  std::vector<std::pair<Tensor, Tensor>> replacements;
  for (const auto& [key, parameter] : named_parameters()) {
    const auto found = given.find(key);
    if (found == given.end() || !is_quantized(found->second) || parameter.requires_grad()) continue;
    check_same_shape("load_state_dict", concat('"', key, '"').c_str(), found->second,
                     parameter.shape());
    replacements.emplace_back(parameter,
                              found->second.to(parameter.device()).astype(parameter.dtype()));
    own.erase(key);
    given.erase(found);
  }
  IncompatibleKeys keys = [&] {
    const UsingTensors in_use;
    return copy_state("model", own, given, strict);
  }();
  if (replacements.empty()) return keys;
  binding::while_tensors_are_unused([&] {
    for (const auto& [parameter, value] : replacements)
      autograd::replace_leaf(parameter, value.detach());
  });
  return keys;
}

}  // namespace tenfuse::nn
