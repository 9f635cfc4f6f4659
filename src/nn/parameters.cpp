#include "nn/parameters.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "ops/core/check.hpp"
#include "tenfuse/nn/parameter.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::nn {

Tensor Parameter(const Tensor& values, bool requires_grad) {
  check_defined("Parameter", {values});
  if (!is_floating(values.dtype())) {
    fail<DTypeMismatch>("Parameter", "the values are ", values.dtype(),
                        "; only a floating dtype has gradients");
  }
  // A leaf that has once required a gradient is a parameter, also when it is frozen.
  return values.detach().set_requires_grad().set_requires_grad(requires_grad);
}

Tensor uniform_parameter(const char* layer, const Shape& shape, int64_t fan_in, DType dtype,
                         Device device, const Generator& generator) {
  if (!is_floating(dtype)) {
    fail<DTypeMismatch>(layer, "the dtype is ", dtype, "; it must be a floating one");
  }
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  Tensor values = rand(shape, {.dtype = compute_type(dtype), .device = device}, generator);
  values -= 0.5;
  values *= 2 * bound;
  return values.astype(dtype);
}

}  // namespace tenfuse::nn
