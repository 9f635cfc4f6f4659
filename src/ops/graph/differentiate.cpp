// The entries to the autograd engine, which supply the few ops that it needs.

#include <algorithm>

#include "autograd/engine.hpp"
#include "core/layout.hpp"
#include "ops/core/check.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse {
namespace {

autograd::Sweep sweep_from(const char* op, const Tensor& y, const Tensor& grad, bool retain_graph) {
  check_defined(op, {y});
  if (!y.requires_grad()) {
    fail<InvalidArgument>(
        op, "the tensor depends on nothing that requires a gradient, or was made under no_grad");
  }
  if (grad.defined()) {
    check_same_shape(op, "the gradient", grad, y.shape());
    common_device(op, {y, grad});
  } else if (y.size() != 1) {
    fail<InvalidArgument>(op, "the tensor is ", y.shape(),
                          "; give its gradient, or reduce it to one element");
  }
  return {.root = y.state().edge,
          .grad = grad.defined() ? grad.astype(y.dtype()) : ones_like(y),
          .retain_graph = retain_graph,
          .add = [](const Tensor& a, const Tensor& b) { return a + b; }};
}

/// `grad` in dense memory that nothing else can reach, copied only if need be.
Tensor take_over(Tensor grad) {
  grad = grad.detach();
  const bool alone = grad.storage().use_count() == 1 && !grad.storage()->read_only();
  const bool fills =
      grad.is_contiguous() && grad.size() * itemsize(grad.dtype()) == grad.storage()->bytes();
  return alone && fills ? grad : clone(grad);
}

}  // namespace

void Tensor::backward(const Tensor& grad, bool retain_graph) const {
  const auto guard = no_grad();
  autograd::Sweep sweep = sweep_from("backward", *this, grad, retain_graph);
  const std::vector<autograd::Edge> leaves = autograd::leaves_below(sweep.root);
  std::vector<Tensor> gradients = autograd::run_backward(std::move(sweep), leaves);
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!gradients[i].defined()) continue;
    autograd::Node& leaf = *leaves[i].node;
    const std::lock_guard lock(leaf.mutex);
    if (!leaf.grad.defined()) {
      leaf.grad = take_over(std::move(gradients[i]));
    } else if (leaf.grad.storage()->read_only() || may_overlap_itself(leaf.grad)) {
      leaf.grad = leaf.grad + gradients[i];
    } else {
      leaf.grad += std::move(gradients[i]);
    }
  }
}

std::vector<Tensor> grad(const Tensor& y, const std::vector<Tensor>& inputs,
                         const Tensor& grad_output, bool create_graph, bool retain_graph) {
  const GradMode mode(create_graph);
  autograd::Sweep sweep = sweep_from("grad", y, grad_output, create_graph || retain_graph);
  std::vector<autograd::Edge> targets;
  for (const Tensor& input : inputs) {
    check_defined("grad", {input});
    if (!input.requires_grad()) {
      fail<InvalidArgument>("grad", "input ", targets.size(), " does not require a gradient");
    }
    targets.push_back(input.state().edge);
  }
  if (const std::optional<size_t> unused = autograd::first_unreached(sweep.root, targets)) {
    fail<InvalidArgument>("grad", "the result does not depend on input ", *unused);
  }
  std::vector<Tensor> gradients = autograd::run_backward(std::move(sweep), targets);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!gradients[i].defined()) gradients[i] = zeros_like(inputs[i]);
  }
  return gradients;
}

}  // namespace tenfuse
