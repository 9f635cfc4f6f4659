#pragma once

// Views of a part of a tensor. The gradients of many parts are added into one tensor in place, so
// backward through a loop over rows takes time in proportion to the rows, and not to their square.

#include "autograd/engine.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse {

template <class Take>
Tensor view_part(const char* op, const Tensor& x, const Take& take);

/// The transpose of `view_part`.
template <class Take>
Tensor among_zeros(const char* op, const Tensor& x, const Shape& shape, const Take& take) {
  const Tensor whole = zeros(shape, {.dtype = x.dtype(), .device = x.device()});
  assign(take(whole), x.detach());
  return autograd::record(op, whole, {x}, {}, [op, take](const autograd::Backward& backward) {
    return autograd::Gradients{view_part(op, backward.grad(), take)};
  });
}

/// `take(x)`, as one node of the tape. `take` captures no tensor, and gives its argument or a view
/// of it in which no element comes twice.
template <class Take>
Tensor view_part(const char* op, const Tensor& x, const Take& take) {
  if (!autograd::is_tracked(x)) return take(x);
  Tensor part;
  {
    const auto guard = no_grad();
    part = take(x);
  }
  if (&part.state() == &x.state()) return x;
  return autograd::record(
      op, part, {x}, {}, [op, take, shape = x.shape()](const autograd::Backward& backward) {
        const Tensor total = autograd::take_gradient_so_far(0, clone);
        if (!total.defined())
          return autograd::Gradients{among_zeros(op, backward.grad(), shape, take)};
        Tensor own = take(total);
        binary_in_place(BinaryOp::Add, own, backward.grad());
        return autograd::Gradients{total};
      });
}

}  // namespace tenfuse
