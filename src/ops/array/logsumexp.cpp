#include "tenfuse/ops/logsumexp.hpp"

namespace tenfuse {

Tensor logsumexp(const Tensor& input, const Axes& axis, bool keepdims) {
  return reduce(ReduceOp::LogSumExp, input, axis, keepdims);
}

}  // namespace tenfuse
