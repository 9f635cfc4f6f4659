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
struct detail::TensorState : std::enable_shared_from_this<TensorState> {
  TensorState(std::shared_ptr<Storage> storage, int64_t byte_offset, DType dtype,
              const Shape& shape, const Strides& strides)
      : storage(std::move(storage)),
        byte_offset(byte_offset),
        dtype(dtype),
        shape(shape),
        strides(strides),
        size(shape.numel()) {}

  std::shared_ptr<Storage> storage;
  int64_t byte_offset;
  DType dtype;
  Shape shape;
  Strides strides;
  int64_t size;
  autograd::Edge edge;
  /// What this is a view of, for as long as anybody holds that.
  std::weak_ptr<const TensorState> base;
};

}  // namespace tenfuse
