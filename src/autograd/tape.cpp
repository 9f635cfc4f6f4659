#include "autograd/tape.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace tenfuse {
namespace {

thread_local bool grad_enabled = true;
std::atomic<uint64_t> next_sequence = 0;

}  // namespace

bool is_grad_enabled() { return grad_enabled; }
void set_grad_enabled(bool enabled) { grad_enabled = enabled; }

namespace autograd {

Node::Node(const char* op, std::vector<Edge> inputs, int output_count, GradientFunction function)
    : op_(op),
      inputs_(std::move(inputs)),
      output_count_(output_count),
      function_(std::move(function)),
      sequence_(next_sequence++) {}

// A chain of nodes is freed by a loop, since recursion would overflow the stack on a deep graph.
Node::~Node() {
  std::vector<std::shared_ptr<Node>> orphans;
  move_edges_to(orphans);
  while (!orphans.empty()) {
    const std::shared_ptr<Node> node = std::move(orphans.back());
    orphans.pop_back();
    if (node.use_count() == 1) node->move_edges_to(orphans);
  }
}

void Node::move_edges_to(std::vector<std::shared_ptr<Node>>& nodes) {
  const auto take = [&](Edge& edge) {
    if (edge.node != nullptr) nodes.push_back(std::move(edge.node));
  };
  for (Edge& edge : inputs_) take(edge);
  for (Saved& saved : saved_) take(saved.edge);
}

void Node::save(const Tensor& tensor) {
  Saved& saved = saved_.emplace_back();
  if (!tensor.defined()) return;
  saved = {tensor.detach(), tensor.storage()->version(), tensor.state().edge};
  saved.is_output = saved.edge.node.get() == this;
  if (saved.is_output) saved.edge.node = nullptr;
}

Gradients Node::apply(const std::shared_ptr<Node>& node, std::span<const Tensor> grads,
                      std::vector<bool> wants, bool retain) {
  std::vector<Tensor> tensors;
  {
    const std::lock_guard lock(node->mutex);
    if (node->freed_) {
      fail<InvalidArgument>("backward", "an earlier backward has freed what ", node->op_,
                            " saved; pass retain_graph to that one");
    }
    for (const Saved& saved : node->saved_) {
      Tensor& tensor = tensors.emplace_back();
      if (!saved.detached.defined()) continue;
      if (saved.detached.storage()->version() != saved.version) {
        fail<InvalidArgument>("backward", "a tensor of shape ", saved.detached.shape(), " that ",
                              node->op_,
                              " saved has been changed in place; change a clone instead");
      }
      tensor = saved.detached.detach();
      tensor.state().edge = {saved.is_output ? node : saved.edge.node, saved.edge.output};
    }
    if (!retain && std::ranges::any_of(tensors, &Tensor::defined)) {
      node->freed_ = true;
      node->saved_.clear();
    }
  }
  return node->function_({grads, tensors, std::move(wants)});
}

bool any_tracked(TensorList tensors) { return std::ranges::any_of(tensors, is_tracked); }

void record_node(const char* op, TensorList outputs, TensorList inputs, TensorList saved,
                 GradientFunction function) {
  std::vector<Edge> edges;
  edges.reserve(inputs.size());
  for (const Tensor& input : inputs)
    edges.push_back(is_tracked(input) ? input.state().edge : Edge{});
  const auto count = static_cast<int>(outputs.size());
  const auto node = std::make_shared<Node>(op, std::move(edges), count, std::move(function));
  for (int i = 0; i < count; ++i) {
    if (outputs[i].defined()) outputs[i].state().edge = {node, i};
  }
  for (const Tensor& tensor : saved) node->save(tensor);
}

}  // namespace autograd
}  // namespace tenfuse
