// The members of Tensor that concern its place in the graph.

#include "autograd/leaf.hpp"

#include "autograd/engine.hpp"
#include "autograd/tape.hpp"
#include "core/fail.hpp"
#include "tenfuse/binding.hpp"

namespace tenfuse {
namespace {

/// The node that holds a leaf's gradient, made on first need.
autograd::Node& leaf_node(const char* op, const Tensor& x) {
  if (!x.is_leaf()) {
    fail<InvalidArgument>(op,
                          "this tensor is the result of a recorded op; use detach() for a leaf");
  }
  std::shared_ptr<autograd::Node>& node = x.state().edge.node;
  if (node == nullptr) {
    auto made = std::make_shared<autograd::Node>();
    made->collects = false;
    made->tensor = x.state().weak_from_this();
    node = std::move(made);
  }
  return *node;
}

}  // namespace

bool Tensor::requires_grad() const {
  const autograd::Node* node = state().edge.node.get();
  return node != nullptr && node->collects;
}

bool Tensor::is_leaf() const {
  const autograd::Node* node = state().edge.node.get();
  return node == nullptr || node->is_leaf();
}

Tensor Tensor::set_requires_grad(bool value) const {
  if (value == requires_grad()) return *this;
  if (storage()->blocks() != nullptr)
    fail<DTypeMismatch>("requires_grad", "the tensor is quantized, and so frozen; dequantize it");
  if (!is_floating(dtype())) {
    fail<DTypeMismatch>("requires_grad", "the tensor is ", dtype(),
                        "; only a floating dtype has gradients");
  }
  autograd::Node& node = leaf_node("requires_grad", *this);
  node.collects = value;
  node.is_parameter = true;
  return *this;
}

Tensor Tensor::grad() const {
  autograd::Node* node = state().edge.node.get();
  if (node == nullptr) return {};
  const std::lock_guard lock(node->mutex);
  // Being its own base marks it as a gradient, which no operator in place may rebind.
  if (node->grad.defined()) {
    auto& held = node->grad.state();
    if (held.base.lock().get() != &held) held.base = held.weak_from_this();
  }
  return node->grad;
}

void Tensor::set_grad(const Tensor& value) const {
  if (value.defined()) {
    if (value.shape() != shape()) {
      fail<ShapeMismatch>("set_grad", "the gradient is ", value.shape(), "; it must be ", shape());
    }
    if (value.dtype() != dtype()) {
      fail<DTypeMismatch>("set_grad", "the gradient is ", value.dtype(), "; it must be ", dtype());
    }
    if (value.device() != device()) {
      fail<DeviceMismatch>("set_grad", "the gradient is on ", value.device(), "; it must be on ",
                           device());
    }
  }
  autograd::Node& node = leaf_node("set_grad", *this);
  // Detached, or a gradient computed from this leaf would keep itself alive.
  Tensor replacement = value.defined() ? value.detach() : value;
  const std::lock_guard lock(node.mutex);
  std::swap(node.grad, replacement);
}

bool binding::is_parameter(const Tensor& x) {
  const autograd::Node* node = x.state().edge.node.get();
  return node != nullptr && node->is_parameter;
}

void binding::mark_module_state(const Tensor& x) {
  if (x.is_leaf() && is_floating(x.dtype())) leaf_node("Module", x).is_module_state = true;
}

binding::Sources binding::sources_of(const Tensor& x) {
  Sources sources;
  if (!x.requires_grad()) return sources;
  for (const autograd::Edge& leaf : autograd::leaves_below(x.state().edge)) {
    const bool dropped = leaf.node->tensor.expired();
    (leaf.node->is_module_state && !dropped ? sources.module_state : sources.other) = true;
    sources.dropped |= dropped;
  }
  return sources;
}

bool autograd::must_stay_a_leaf(const Tensor& x) {
  const Node* node = x.state().edge.node.get();
  return node != nullptr && (node->is_parameter || node->is_module_state);
}

void autograd::replace_leaf(const Tensor& target, const Tensor& source) {
  const std::shared_ptr<Node> old = target.state().edge.node;
  if (old != nullptr) {
    Node& node = leaf_node("to", source);
    node.is_parameter = old->is_parameter.load();
    node.is_module_state = old->is_module_state.load();
    node.tensor = target.state().weak_from_this();
  }
  target.state() = source.state();
}

}  // namespace tenfuse
