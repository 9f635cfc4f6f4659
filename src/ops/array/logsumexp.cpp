#include "tenfuse/ops/logsumexp.hpp"

#include <limits>

#include "ops/array/summing.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {

Tensor logsumexp(const Tensor& input, const Axes& axis, bool keepdims) {
  constexpr const char* kOp = "logsumexp";
  const Reduced reduced(kOp, input, axis);
  const Tensor x = is_floating(input.dtype()) ? input : input.astype(DType::Float32);
  check_floating(kOp, x);
  // The result does not depend on the shift, which therefore needs no gradient.
  const Tensor largest =
      reduce(reduced.count() > 0 ? ReduceOp::Max : ReduceOp::Sum, x.detach(), axis, true);
  const auto powers = [](DType wide, ReduceAxis sum) {
    const auto [x, largest] = operands<2>();
    return Result{exp(x - where(isfinite(largest), largest, 0)), wide, sum};
  };
  const Tensor total =
      summed(kOp, cached_formula(powers, compute_type(x.dtype()), summed_in_map(reduced)),
             {x, largest}, reduced)[0];
  const auto finish = [](DType dtype) {
    const auto [total, largest] = operands<2>();
    const Expr result = log(where(total == 0, 1, total)) + where(isfinite(largest), largest, 0);
    return Result{where(total == 0, -std::numeric_limits<double>::infinity(), result), dtype};
  };
  return reshape(apply_map(kOp, cached_formula(finish, x.dtype()), {total, largest})[0],
                 reduced.shape(keepdims));
}

}  // namespace tenfuse
