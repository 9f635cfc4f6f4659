#pragma once

#include <memory>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

namespace autograd {
class Node;

/// Where a tensor's gradient goes: an output of a node, or nowhere.
struct Edge {
  std::shared_ptr<Node> node{};
  int output = 0;
};
}  // namespace autograd

/// What the copies of a Tensor share.
struct detail::TensorState {
  std::shared_ptr<Storage> storage;
  int64_t byte_offset;
  DType dtype;
  Shape shape;
  Strides strides;
  int64_t size;
  autograd::Edge edge{};
};

}  // namespace tenfuse
