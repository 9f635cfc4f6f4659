#include "tenfuse/ops/masks.hpp"

#include <algorithm>
#include <limits>

#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/number_range.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/statistics.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// `value`, such that it cannot promote an integer or a bool `dtype`, whose values would round.
Operand fill_for(const char* op, const Operand& value, DType dtype) {
  if (is_floating(dtype)) return value;
  if (value.is_tensor()) return value.tensor().astype(dtype);
  check_in_range(op, value.number(), dtype);
  if (dtype == DType::Bool) return value.number().to_double() != 0;
  return value.number().to_int64();
}

Tensor closeness(const char* op, const Operand& a, const Operand& b, double rtol, double atol,
                 bool equal_nan) {
  if (!(rtol >= 0 && atol >= 0))
    fail<InvalidArgument>(op, "rtol is ", rtol, ", atol is ", atol, "; both must be 0 or more");
  const auto make = [](bool equal_nan) {
    const auto [a, b, rtol, atol] = operands<4>();
    // Integers become floats before they are subtracted, which could wrap.
    const Expr distance = abs(a * 1.0 - b * 1.0);
    const Expr close = (a == b) | (isfinite(distance) & (distance <= atol + rtol * abs(b * 1.0)));
    return equal_nan ? close | (isnan(a) & isnan(b)) : close;
  };
  return apply_map(op, cached_formula(make, equal_nan), {a, b, rtol, atol})[0];
}

}  // namespace

Tensor masked_fill(const Tensor& x, const Tensor& mask, const Operand& value) {
  constexpr const char* kOp = "masked_fill";
  check_defined(kOp, {x, mask, value});
  check_same_dtype(kOp, "mask", mask, DType::Bool);
  const auto make = [](DType dtype) {
    const auto [x, mask, value] = operands<3>();
    return Result{where(mask, value, x), dtype};
  };
  return apply_map(kOp, cached_formula(make, x.dtype()),
                   {x, mask, fill_for(kOp, value, x.dtype())})[0];
}

Expr masked_fill(const Expr& x, const Expr& mask, const Expr& value) {
  return where(mask, value, x);
}

Tensor one_hot(const Tensor& x, int64_t num_classes) {
  constexpr const char* kOp = "one_hot";
  check_defined(kOp, {x});
  check_index_dtype(kOp, "x", x);
  if (num_classes < -1 || (num_classes == -1 && x.size() == 0)) {
    fail<InvalidArgument>(kOp, "num_classes is ", num_classes, " and x is ", x.shape(),
                          "; give the number of classes, or -1 if x is not empty");
  }
  if (num_classes == -1) {
    // The check below names a class that these bounds leave out.
    const int64_t most = std::numeric_limits<int32_t>::max();
    num_classes = std::clamp<int64_t>(max(x).item<int64_t>(), 0, most) + 1;
  }
  Shape shape = x.shape();
  shape.push_back(num_classes);
  const Tensor index = expand_dims(x, -1);
  return scatter_along(kOp, {}, shape, x.ndim(), index,
                       broadcast_to(ones({}, {DType::Int64, x.device()}), index.shape()));
}

Tensor isclose(const Operand& a, const Operand& b, double rtol, double atol, bool equal_nan) {
  return closeness("isclose", a, b, rtol, atol, equal_nan);
}

bool allclose(const Operand& a, const Operand& b, double rtol, double atol, bool equal_nan) {
  return all(closeness("allclose", a, b, rtol, atol, equal_nan)).item<bool>();
}

}  // namespace tenfuse
