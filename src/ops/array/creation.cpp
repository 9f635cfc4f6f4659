#include "tenfuse/ops/creation.hpp"

#include <cmath>

#include "core/layout.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/number_range.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse {
namespace {

TensorOptions options_of(const Tensor& x) { return {.dtype = x.dtype(), .device = x.device()}; }

DType default_dtype(const Scalar& value) {
  return is_floating(value.dtype()) ? DType::Float32 : value.dtype();
}

bool is_whole(const Scalar& value) { return std::trunc(value.to_double()) == value.to_double(); }

int64_t count_steps(Scalar start, Scalar stop, Scalar step, bool integers) {
  const double estimate = std::ceil((stop.to_double() - start.to_double()) / step.to_double());
  if (!std::isfinite(estimate) || !std::isfinite(step.to_double())) {
    fail<InvalidArgument>("arange", "from ", start, " to ", stop, " in steps of ", step,
                          " has no end; the step must not be 0, and all must be finite");
  }
  if (estimate > 0x1p62) {
    fail<InvalidArgument>("arange", "from ", start, " to ", stop, " in steps of ", step,
                          " has too many elements; the limit is 2^59");
  }
  if (!integers) return static_cast<int64_t>(std::max(estimate, 0.0));
  const __int128 stride = step.to_int64();
  const __int128 span =
      __int128{stop.to_int64()} - start.to_int64() + stride - (stride > 0 ? 1 : -1);
  return static_cast<int64_t>(std::max<__int128>(span / stride, 0));
}

/// A stride that no element uses can be anything, and a view's arithmetic on it could overflow.
Strides tamed(const Shape& shape, Strides strides) {
  constexpr int64_t kLargest = int64_t{1} << 48;
  if (shape.numel() == 0) return contiguous_strides(shape);
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1 && (strides[axis] > kLargest || strides[axis] < -kLargest))
      strides[axis] = 1;
  }
  return strides;
}

}  // namespace

Tensor empty(const Shape& shape, const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(DType::Float32);
  Tensor x(allocate_storage(options.device, shape.numel() * itemsize(dtype)), dtype, shape,
           contiguous_strides(shape));
  if (options.requires_grad) x.set_requires_grad();
  return x;
}

Tensor full(const Shape& shape, Scalar value, const TensorOptions& options) {
  const Tensor x = empty(
      shape, {.dtype = options.dtype.value_or(default_dtype(value)), .device = options.device});
  check_in_range("full", value, x.dtype());
  assign(x, value);
  return x.set_requires_grad(options.requires_grad);
}

Tensor zeros(const Shape& shape, const TensorOptions& options) { return full(shape, 0.0, options); }
Tensor ones(const Shape& shape, const TensorOptions& options) { return full(shape, 1.0, options); }

Tensor empty_like(const Tensor& x) { return empty(x.shape(), options_of(x)); }
Tensor zeros_like(const Tensor& x) { return zeros(x.shape(), options_of(x)); }
Tensor ones_like(const Tensor& x) { return ones(x.shape(), options_of(x)); }
Tensor full_like(const Tensor& x, Scalar value) { return full(x.shape(), value, options_of(x)); }

Tensor arange(Scalar start, Scalar stop, Scalar step, const TensorOptions& options) {
  const bool integers =
      !is_floating(start.dtype()) && !is_floating(stop.dtype()) && !is_floating(step.dtype());
  const DType dtype = options.dtype.value_or(integers ? DType::Int64 : DType::Float32);
  const int64_t count = count_steps(start, stop, step, integers);
  if (count > 0 && is_integer(dtype)) {
    check_in_range("arange", start, dtype);
    const Scalar last =
        integers ? Scalar(static_cast<int64_t>(start.to_int64() +
                                               (__int128{step.to_int64()} * (count - 1))))
                 : Scalar(start.to_double() + (step.to_double() * static_cast<double>(count - 1)));
    check_in_range("arange", last, dtype);
  }
  const Tensor x = empty({count}, {.dtype = dtype, .device = options.device});
  // Integers from 0.0 in steps of 1.0 must not pass through float32.
  const bool exact = integers || (is_integer(dtype) && is_whole(start) && is_whole(step));
  const auto make = [](DType dtype, bool exact) {
    const auto [index, start, step] = operands<3>();
    const DType type = exact ? DType::Int64 : promote_types(dtype, DType::Float32);
    return Result{start.astype(type) + step.astype(type) * index.astype(type), dtype};
  };
  write_map("arange", cached_formula(make, dtype, exact),
            {positions(x.shape(), x.device()), start, step}, {x});
  return x.set_requires_grad(options.requires_grad);
}

Tensor from_memory(void* first, DType dtype, const Shape& shape, const Strides& strides,
                   Device device, std::shared_ptr<void> owner, bool read_only) {
  if (!has_addresses(device)) {
    fail<InvalidArgument>("from_memory", "memory on ", device, " has no address; use cpu or cuda");
  }
  const ByteRange range = byte_range(shape, strides, dtype);
  const auto address = reinterpret_cast<uintptr_t>(first);
  if (!range.empty() && (address == 0 || address % itemsize(dtype) != 0)) {
    fail<InvalidArgument>("from_memory", "the address is null, or not aligned to ", itemsize(dtype),
                          " bytes as ", dtype, " needs; copy the data instead");
  }
  Buffer buffer(std::move(owner), static_cast<std::byte*>(first) + range.first);
  const Storage::Kind kind = read_only ? Storage::Kind::ReadOnly : Storage::Kind::Borrowed;
  return {std::make_shared<Storage>(device, std::move(buffer), range.size(), kind), dtype, shape,
          tamed(shape, strides), -range.first};
}

}  // namespace tenfuse
