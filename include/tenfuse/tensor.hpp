#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tenfuse/device.hpp"
#include "tenfuse/dtype.hpp"
#include "tenfuse/scalar.hpp"
#include "tenfuse/shape.hpp"
#include "tenfuse/storage.hpp"

namespace tenfuse {

namespace detail {
struct TensorState;
}

/// A strided view of a storage, and its place in the autograd graph. A Tensor is a handle: copies
/// refer to the same tensor. A default-constructed one is undefined, and stands for "none" in
/// optional arguments; any other use of it throws InvalidArgument.
class TENFUSE_API Tensor {
 public:
  Tensor() = default;
  /// A view of `storage` whose first element is `byte_offset` bytes in. Throws InvalidArgument if
  /// it reaches outside the storage.
  Tensor(std::shared_ptr<Storage> storage, DType dtype, const Shape& shape, const Strides& strides,
         int64_t byte_offset = 0);

  bool defined() const { return state_ != nullptr; }
  const Shape& shape() const;
  const Strides& strides() const;
  DType dtype() const;
  Device device() const;
  int64_t ndim() const { return shape().size(); }
  /// The number of elements.
  int64_t size() const;
  /// Whether the elements lie in row-major order with no gaps.
  bool is_contiguous() const;
  const std::shared_ptr<Storage>& storage() const;
  int64_t byte_offset() const;
  /// The first element's address, on the CPU or on CUDA.
  void* data() const;

  /// This tensor if it is on `device` already, else a copy there. Differentiable.
  Tensor to(Device device) const;
  /// This tensor if it has `dtype` already, else a converted copy. Differentiable.
  Tensor astype(DType dtype) const;
  /// The only element. Waits for the device. Throws ShapeMismatch for any other size.
  Scalar scalar() const;
  /// The only element, as a `T`.
  template <Element T = double>
  T item() const {
    T value{};
    scalar().store(&value, dtype_of<T>);
    return value;
  }
  /// Writes the elements to host memory in row-major order, converted to `dtype`.
  void copy_to_host(void* destination, DType dtype) const;
  /// The elements in row-major order. Read a bool tensor as `uint8_t`.
  template <Element T = double>
  std::vector<T> to_vector() const {
    std::vector<T> values(static_cast<size_t>(size()));
    copy_to_host(values.data(), dtype_of<T>);
    return values;
  }

  bool requires_grad() const;
  /// Makes a floating-point leaf collect a gradient, or stop collecting. Returns this tensor.
  Tensor set_requires_grad(bool value = true) const;
  /// Whether no recorded op produced this tensor.
  bool is_leaf() const;
  /// What `backward` has collected for this leaf; undefined before the first.
  Tensor grad() const;
  /// Replaces the collected gradient; an undefined `value` clears it.
  void set_grad(const Tensor& value) const;
  /// The same memory, outside the autograd graph.
  Tensor detach() const;
  /// Adds to the `grad` of every leaf that this tensor depends on. `grad` may be left out for a
  /// single element. What the graph saved is freed unless `retain_graph` is set.
  void backward(const Tensor& grad = {}, bool retain_graph = false) const;

  /// For the library's own layers.
  detail::TensorState& state() const;

 private:
  std::shared_ptr<detail::TensorState> state_;
};

/// A tensor or a number.
class Operand {
 public:
  Operand() = default;
  Operand(Tensor tensor) : value_(std::move(tensor)) {}
  Operand(Scalar number) : value_(number) {}
  template <Number T>
  Operand(T number) : value_(Scalar(number)) {}

  bool is_tensor() const { return value_.index() == 0; }
  const Tensor& tensor() const { return std::get<Tensor>(value_); }
  const Scalar& number() const { return std::get<Scalar>(value_); }

 private:
  std::variant<Tensor, Scalar> value_;
};

/// How to make a new tensor. The dtype defaults to float32, or to that of the values given.
struct TensorOptions {
  std::optional<DType> dtype{};
  Device device{};
  bool requires_grad = false;
};

/// The values, abridged when there are many, with the dtype and the device.
TENFUSE_API std::string to_string(const Tensor& tensor);
TENFUSE_API std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

}  // namespace tenfuse
