#pragma once

#include <functional>
#include <initializer_list>
#include <mutex>
#include <span>
#include <vector>

#include "autograd/saved.hpp"
#include "core/tensor_state.hpp"
#include "tenfuse/autograd.hpp"

namespace tenfuse::autograd {

/// One per input, with the input's shape and dtype; undefined where there is none.
using Gradients = std::vector<Tensor>;

/// What an op's gradient function is given.
struct Backward {
  /// One per output; undefined for an output that got none, but never all of them.
  std::span<const Tensor> grads;
  /// What the op asked to save.
  std::span<const Tensor> saved;
  /// One per input: whether anybody needs its gradient.
  std::vector<bool> wants;

  const Tensor& grad() const { return grads[0]; }
};

/// It must capture no tensor: the tape could then neither check nor free it.
using GradientFunction = std::function<Gradients(const Backward&)>;

/// A recorded op, or a leaf.
class Node {
 public:
  /// A leaf.
  Node() : Node("leaf", {}, 1, nullptr) {}
  /// A recorded op.
  static std::shared_ptr<Node> make(const char* op, std::vector<Edge> inputs, int output_count,
                                    GradientFunction function);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node() = default;

  bool is_leaf() const { return function_ == nullptr; }
  const std::vector<Edge>& inputs() const { return inputs_; }
  const GradientFunction& function() const { return function_; }
  const std::vector<SavedTensor>& saved() const { return saved_; }
  int output_count() const { return output_count_; }
  /// Larger than that of every node that this one depends on.
  uint64_t sequence() const { return sequence_; }

  /// Keeps `tensor`, which may be undefined or one of this node's outputs.
  void save(const Tensor& tensor);
  /// Runs the gradient function of `node`. Throws InvalidArgument if a saved tensor has been
  /// changed or freed.
  static Gradients apply(const std::shared_ptr<Node>& node, std::span<const Tensor> grads,
                         std::vector<bool> wants, bool retain);

  /// Guards what is saved, and `grad`.
  std::mutex mutex;
  /// What a leaf has collected.
  Tensor grad;
  /// False for a leaf that does not require a gradient at present.
  std::atomic<bool> collects = true;
  /// Whether a leaf has ever required a gradient, and whether a module holds it.
  std::atomic<bool> is_parameter = false;
  std::atomic<bool> is_module_state = false;
  /// A leaf's tensor.
  std::weak_ptr<const detail::TensorState> tensor;

 private:
  Node(const char* op, std::vector<Edge> inputs, int output_count, GradientFunction function);
  static void destroy(Node* node) noexcept;

  const char* op_;
  std::vector<Edge> inputs_;
  int output_count_;
  GradientFunction function_;
  std::vector<SavedTensor> saved_;
  bool freed_ = false;
  uint64_t sequence_;
  Node* next_orphan_ = nullptr;
};

/// A list of tensors that an op spells out in braces, or has at hand.
class TensorList : public std::span<const Tensor> {
 public:
  TensorList(std::initializer_list<Tensor> tensors) : span(tensors.begin(), tensors.size()) {}
  TensorList(const std::vector<Tensor>& tensors) : span(tensors) {}
};

/// Whether gradients are on, and `x` is defined and requires one.
inline bool is_tracked(const Tensor& x) {
  return x.defined() && x.requires_grad() && is_grad_enabled();
}
bool any_tracked(TensorList tensors);

/// Makes the `outputs`, which are new tensors, results of `op`. Undefined entries are passed over.
void record_node(const char* op, TensorList outputs, TensorList inputs, TensorList saved,
                 GradientFunction function);

/// Records the gradient of an op with one output, if an input is tracked. Returns `output`.
template <class Function>
Tensor record(const char* op, const Tensor& output, TensorList inputs, TensorList saved,
              Function function) {
  if (any_tracked(inputs) && is_floating(output.dtype())) {
    record_node(op, {output}, inputs, saved, std::move(function));
  }
  return output;
}

}  // namespace tenfuse::autograd
