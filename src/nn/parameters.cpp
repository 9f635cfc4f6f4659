#include "nn/parameters.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::nn {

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

Tensor narrowed(const Tensor& parameter, const Tensor& x) {
  const bool narrower = parameter.defined() && x.defined() && is_floating(x.dtype()) &&
                        itemsize(x.dtype()) < itemsize(parameter.dtype());
  return narrower ? parameter.astype(x.dtype()) : parameter;
}

}  // namespace tenfuse::nn
