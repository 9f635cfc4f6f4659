#include "tenfuse/ops/softmax.hpp"

#include "autograd/tape.hpp"
#include "backend/dispatch.hpp"
#include "ops/core/launch.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/reduce.hpp"

namespace tenfuse {
namespace {

using autograd::Backward;
using autograd::Gradients;

/// As in PyTorch, a tensor with no axes is one row of one element.
struct Rows {
  int64_t axis;
  bool log;

  Rows(const char* op, const Tensor& x, int64_t along, bool log) : log(log) {
    check_floating(op, x);
    axis = resolve_axis(op, along, std::max<int64_t>(x.ndim(), 1));
  }

  AxisView of(const Tensor& x) const { return {x, axis, std::min(axis + 1, x.ndim())}; }
  Tensor sums(const Tensor& x) const { return sum(x, axis, true); }
};

Tensor backward_rows(const Tensor& grad, const Tensor& output, Rows rows);

/// The gradients of `backward_rows`, for second derivatives.
Gradients second_gradients(const Backward& backward, Rows rows) {
  const Tensor& outer = backward.grad();
  const Tensor& grad = backward.saved[0];
  const Tensor& output = backward.saved[1];
  if (rows.log) {
    const Tensor weighted = outer * exp(output);
    return {outer - rows.sums(weighted), -weighted * rows.sums(grad)};
  }
  return {backward_rows(outer, output, rows),
          outer * (grad - rows.sums(grad * output)) - grad * rows.sums(outer * output)};
}

Tensor backward_rows(const Tensor& grad, const Tensor& output, Rows rows) {
  const Tensor result = empty_like(output);
  if (result.size() > 0) {
    dispatch(SoftmaxBackwardDesc{rows.of(grad), rows.of(output), rows.of(result), rows.log});
  }
  return autograd::record(
      "softmax_bwd", result, {grad, output}, {grad, output},
      [rows](const Backward& backward) { return second_gradients(backward, rows); });
}

Tensor forward_rows(const char* op, const Tensor& x, int64_t axis, bool log) {
  const Rows rows(op, x, axis, log);
  const Tensor y = empty_like(x);
  if (y.size() > 0) dispatch(SoftmaxDesc{rows.of(x), rows.of(y), log});
  return autograd::record(op, y, {x}, {y}, [rows](const Backward& backward) {
    return Gradients{backward_rows(backward.grad(), backward.saved[0], rows)};
  });
}

}  // namespace

Tensor softmax(const Tensor& x, int64_t axis) { return forward_rows("softmax", x, axis, false); }
Tensor log_softmax(const Tensor& x, int64_t axis) {
  return forward_rows("log_softmax", x, axis, true);
}

Tensor softmax_bwd(const Tensor& grad, const Tensor& output, int64_t axis) {
  const Rows rows("softmax_bwd", output, axis, false);
  check_alike("softmax_bwd", "grad", grad, output);
  return backward_rows(grad, output, rows);
}

}  // namespace tenfuse
