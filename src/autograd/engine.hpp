#pragma once

#include <optional>
#include <vector>

#include "autograd/tape.hpp"

namespace tenfuse::autograd {

struct Sweep {
  Edge root;
  Tensor grad;
  bool retain_graph = false;
  /// Sums two gradients of one tensor. The engine knows no op.
  Tensor (*add)(const Tensor&, const Tensor&) = nullptr;
};

/// The leaves that collect a gradient, among what `root` depends on.
std::vector<Edge> leaves_below(const Edge& root);

/// The index of the first of `targets` that `root` does not depend on.
std::optional<size_t> first_unreached(const Edge& root, const std::vector<Edge>& targets);

/// The gradient at each of `targets`; undefined for one that none reaches. It runs only the nodes
/// between the root and a target, newest first, so gradients add up in a fixed order.
std::vector<Tensor> run_backward(Sweep sweep, const std::vector<Edge>& targets);

/// For a gradient function whose result is mostly zeros. If input `index` of the running node has a
/// gradient already, this takes it away: the function must add its own to that, in place, and
/// return it. It is contiguous and nothing else can reach it, if need be through `copy`.
///
/// It is undefined if there is none yet, or if backward is itself being recorded.
Tensor take_gradient_so_far(size_t index, Tensor (*copy)(const Tensor&));

}  // namespace tenfuse::autograd
