// The members of Tensor that concern its place in the graph.

#include "autograd/tape.hpp"
#include "core/fail.hpp"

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
    node = std::make_shared<autograd::Node>();
    node->collects = false;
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
  if (!is_floating(dtype())) {
    fail<DTypeMismatch>("requires_grad", "the tensor is ", dtype(),
                        "; only a floating dtype has gradients");
  }
  leaf_node("requires_grad", *this).collects = value;
  return *this;
}

Tensor Tensor::grad() const {
  autograd::Node* node = state().edge.node.get();
  if (node == nullptr) return {};
  const std::lock_guard lock(node->mutex);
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

}  // namespace tenfuse
