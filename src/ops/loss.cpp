#include "tenfuse/ops/loss.hpp"

#include "ops/check.hpp"
#include "ops/gather.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/softmax.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

Tensor reduce_terms(const Tensor& terms, Reduction reduction) {
  switch (reduction) {
    case Reduction::Mean:
      return mean(terms);
    case Reduction::Sum:
      return sum(terms);
    case Reduction::None:
      break;
  }
  return terms;
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& target, Reduction reduction) {
  constexpr const char* kOp = "cross_entropy";
  check_defined(kOp, {logits, target});
  check_floating(kOp, logits);
  check_index_dtype(kOp, "target", target);
  common_device(kOp, {logits, target});
  if (logits.ndim() == 0) fail<ShapeMismatch>(kOp, "logits is []; it needs an axis of classes");
  const int64_t axis = logits.ndim() == 1 ? 0 : 1;
  Shape shape = logits.shape();
  shape.erase(axis);
  if (target.shape() != shape) {
    fail<ShapeMismatch>(kOp, "logits is ", logits.shape(), ", target is ", target.shape(),
                        "; target must be ", shape, ", with one class in each element");
  }
  const Tensor picked =
      gather_along(kOp, log_softmax(logits, axis), axis, expand_dims(target, axis));
  return reduce_terms(-squeeze(picked, axis), reduction);
}

}  // namespace tenfuse
