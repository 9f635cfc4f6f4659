#pragma once

// What the bridge needs of PyTorch. It knows PyTorch only through DLPack's C exchange API and
// through Python calls, so one build serves every version of it. All of this needs the GIL.

#include "arguments.hpp"

namespace tenfuse::python::torch {

/// Where a tensor's elements lie. `data` is null if it has no memory.
struct Layout {
  void* data = nullptr;
  DType dtype = DType::Float32;
  Device device;
  Shape shape;
  Strides strides;
};

bool is_tensor(nb::handle object);
/// Whether it is a Tensor or a Parameter, and of no subclass.
bool is_stock_tensor(nb::handle object);
bool is_meta(nb::handle tensor);

/// By one C call. Nothing before PyTorch 2.10, and for a tensor that tenfuse cannot view.
std::optional<Layout> exchanged_layout(nb::handle tensor);
/// Raises for a tensor that tenfuse cannot view. One that has its values only on paper, as a lazy
/// negation has, is replaced by one that has them in memory.
Layout layout_of(nb::object& tensor);

void* current_stream(Device device);
bool allows_tf32();
/// Makes a backward pass that saved the tensor raise.
void increment_version(nb::handle tensor);

/// Makes tensors on one device, in memory of PyTorch's allocator.
class Factory {
 public:
  explicit Factory(Device device);

  nb::object empty(const Shape& shape, DType dtype) const;

 private:
  Device device_;
  /// Null for a GPU that is not the current one.
  nb::handle empty_strided_;
};

void* address_of(nb::handle tensor);
/// A tensor like `x` on the storage of `flat`, which has one axis. To autograd it is no view.
nb::object reinterpreted(nb::handle flat, DType flat_dtype, const Tensor& x);

}  // namespace tenfuse::python::torch
