#include "autograd/tape.hpp"

#include <algorithm>
#include <utility>

#include "autograd/reads.hpp"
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

std::shared_ptr<Node> Node::make(const char* op, std::vector<Edge> inputs, int output_count,
                                 GradientFunction function) {
  return {new Node(op, std::move(inputs), output_count, std::move(function)), destroy};
}

// A chain of nodes is freed by a loop, since recursion would overflow the stack on a deep graph.
// That holds also where the chain runs through a user's function, which may own any tensor. The
// nodes that wait link to one another, as there may be no memory left for a list.
void Node::destroy(Node* node) noexcept {
  thread_local Node* orphans = nullptr;
  thread_local bool is_looping = false;
  node->next_orphan_ = std::exchange(orphans, node);
  if (std::exchange(is_looping, true)) return;
  while (orphans != nullptr) delete std::exchange(orphans, orphans->next_orphan_);
  is_looping = false;
}

void Node::save(const Tensor& tensor) { saved_.emplace_back(tensor, this); }

Gradients Node::apply(const std::shared_ptr<Node>& node, std::span<const Tensor> grads,
                      std::vector<bool> wants, bool retain) {
  std::vector<SavedTensor> saved;
  {
    const std::lock_guard lock(node->mutex);
    if (node->freed_) {
      fail<InvalidArgument>("backward", "an earlier backward has freed what ", node->op_,
                            " saved; pass retain_graph to that one");
    }
    saved = node->saved_;
  }
  // With no lock held, since this may run a user's function.
  std::vector<Tensor> tensors;
  tensors.reserve(saved.size());
  for (const SavedTensor& each : saved) tensors.push_back(each.restore(node->op_, node));
  if (!retain && std::ranges::any_of(tensors, &Tensor::defined)) {
    const std::lock_guard lock(node->mutex);
    node->freed_ = true;
    node->saved_.clear();
  }
  saved.clear();
  return node->function_({grads, tensors, std::move(wants)});
}

bool any_tracked(TensorList tensors) { return std::ranges::any_of(tensors, is_tracked); }

void record_node(const char* op, TensorList outputs, TensorList inputs, TensorList saved,
                 GradientFunction function) {
  LeafReads::Scope::note(inputs);
  std::vector<Edge> edges;
  edges.reserve(inputs.size());
  for (const Tensor& input : inputs)
    edges.push_back(is_tracked(input) ? input.state().edge : Edge{});
  const auto count = static_cast<int>(outputs.size());
  const auto node = Node::make(op, std::move(edges), count, std::move(function));
  for (int i = 0; i < count; ++i) {
    if (outputs[i].defined()) outputs[i].state().edge = {node, i};
  }
  for (const Tensor& tensor : saved) node->save(tensor);
}

}  // namespace autograd
}  // namespace tenfuse
