#include "autograd/engine.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace tenfuse::autograd {
namespace {

using NodeList = std::vector<std::shared_ptr<Node>>;

/// What `root` depends on, itself included, with each node after its inputs.
NodeList nodes_below(const std::shared_ptr<Node>& root) {
  NodeList nodes = {root};
  std::unordered_set<const Node*> seen = {root.get()};
  for (size_t next = 0; next < nodes.size(); ++next) {
    for (const Edge& input : nodes[next]->inputs()) {
      if (input.node != nullptr && seen.insert(input.node.get()).second)
        nodes.push_back(input.node);
    }
  }
  std::ranges::sort(nodes, {}, &Node::sequence);
  return nodes;
}

/// The gradients that have arrived at the nodes that need them.
class Inboxes {
 public:
  explicit Inboxes(Tensor (*add)(const Tensor&, const Tensor&)) : add_(add) {}

  void open(const Node& node) { inboxes_[&node].resize(node.output_count()); }
  bool is_open(const Node* node) const { return inboxes_.contains(node); }
  std::vector<Tensor>& of(const Node& node) { return inboxes_.at(&node); }

  void deliver(const Edge& edge, Tensor grad) {
    if (!grad.defined() || !is_open(edge.node.get())) return;
    Tensor& sum = of(*edge.node)[edge.output];
    sum = sum.defined() ? add_(sum, grad) : std::move(grad);
  }

 private:
  Tensor (*add_)(const Tensor&, const Tensor&);
  std::unordered_map<const Node*, std::vector<Tensor>> inboxes_;
};

/// Names the node whose gradient function this thread is in. That may start a backward of its own.
struct Running {
  Running(Inboxes& inboxes, const Node& node) : inboxes(inboxes), node(node) { innermost = this; }
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running() { innermost = outer; }

  static inline thread_local const Running* innermost = nullptr;
  Inboxes& inboxes;
  const Node& node;
  const Running* outer = innermost;
};

}  // namespace

Tensor take_gradient_so_far(size_t index, Tensor (*copy)(const Tensor&)) {
  const Running* running = Running::innermost;
  if (running == nullptr || is_grad_enabled()) return {};
  const Edge& edge = running->node.inputs()[index];
  if (!running->inboxes.is_open(edge.node.get())) return {};
  Tensor sum = std::exchange(running->inboxes.of(*edge.node)[edge.output], {});
  if (!sum.defined()) return sum;
  const bool is_alone =
      sum.state().weak_from_this().use_count() == 1 && sum.storage().use_count() == 1;
  return is_alone && !sum.storage()->read_only() && sum.is_contiguous() ? sum : copy(sum);
}

std::vector<Edge> leaves_below(const Edge& root) {
  std::vector<Edge> leaves;
  for (std::shared_ptr<Node>& node : nodes_below(root.node)) {
    if (node->is_leaf() && node->collects) leaves.push_back({std::move(node)});
  }
  return leaves;
}

std::optional<size_t> first_unreached(const Edge& root, const std::vector<Edge>& targets) {
  const NodeList nodes = nodes_below(root.node);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!std::ranges::binary_search(nodes, targets[i].node->sequence(), {}, &Node::sequence))
      return i;
  }
  return std::nullopt;
}

std::vector<Tensor> run_backward(Sweep sweep, const std::vector<Edge>& targets) {
  Inboxes inboxes(sweep.add);
  std::unordered_set<const Node*> target_nodes;
  for (const Edge& target : targets) {
    inboxes.open(*target.node);
    target_nodes.insert(target.node.get());
  }
  const auto is_wanted = [&](const Edge& edge) { return inboxes.is_open(edge.node.get()); };

  NodeList to_run;
  for (std::shared_ptr<Node>& node : nodes_below(sweep.root.node)) {
    if (std::ranges::none_of(node->inputs(), is_wanted)) continue;
    inboxes.open(*node);
    to_run.push_back(std::move(node));
  }

  inboxes.deliver(sweep.root, std::move(sweep.grad));
  for (; !to_run.empty(); to_run.pop_back()) {
    const std::shared_ptr<Node>& node = to_run.back();
    std::vector<Tensor>& grads = inboxes.of(*node);
    if (std::ranges::none_of(grads, &Tensor::defined)) continue;
    std::vector<bool> wants;
    for (const Edge& input : node->inputs()) wants.push_back(is_wanted(input));
    const Running running(inboxes, *node);
    Gradients results = Node::apply(node, grads, std::move(wants), sweep.retain_graph);
    if (!target_nodes.contains(node.get())) grads.clear();
    for (size_t i = 0; i < results.size(); ++i)
      inboxes.deliver(node->inputs()[i], std::move(results[i]));
  }

  std::vector<Tensor> found;
  found.reserve(targets.size());
  for (const Edge& target : targets) found.push_back(inboxes.of(*target.node)[target.output]);
  return found;
}

}  // namespace tenfuse::autograd
