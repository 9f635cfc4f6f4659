// Copies between the host and a device, and between devices.

#include "autograd/tape.hpp"
#include "ops/core/check.hpp"
#include "ops/core/quantized.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse {
namespace {

int64_t bytes_of(const Tensor& x) { return x.size() * itemsize(x.dtype()); }

Tensor upload(const void* data, DType dtype, const Shape& shape, Device device) {
  Tensor x = empty(shape, {.dtype = dtype, .device = device});
  if (x.size() > 0) backend_for(device).upload(data, *x.storage(), 0, bytes_of(x));
  return x;
}

void download(const Tensor& x, void* data) {
  const Tensor dense = contiguous(x.detach());
  Backend& backend = backend_for(x.device());
  if (x.size() == 0) return backend.synchronize();
  backend.download(*dense.storage(), dense.byte_offset(), data, bytes_of(dense));
}

Tensor on_host(const Tensor& x) {
  if (x.device().is_cpu()) return contiguous(x.detach());
  Tensor host = empty(x.shape(), {.dtype = x.dtype()});
  download(x, host.data());
  return host;
}

}  // namespace

// Conversions are done on the CPU, since a device may lack the host's dtype.

Tensor from_host(const void* data, DType dtype, const Shape& shape, const TensorOptions& options) {
  if (data == nullptr && shape.numel() > 0) fail<InvalidArgument>("asarray", "the data is null");
  const DType target = options.dtype.value_or(dtype);
  const Tensor x = target == dtype
                       ? upload(data, dtype, shape, options.device)
                       : upload(data, dtype, shape, Device()).astype(target).to(options.device);
  return x.set_requires_grad(options.requires_grad);
}

void Tensor::copy_to_host(void* destination, DType dtype) const {
  if (destination == nullptr && size() > 0)
    fail<InvalidArgument>("copy_to_host", "the destination is null");
  download(dtype == this->dtype() ? *this : on_host(*this).astype(dtype), destination);
}

Scalar Tensor::scalar() const {
  if (size() != 1)
    fail<ShapeMismatch>("item", "the tensor is ", shape(), "; it must have one element");
  int64_t element = 0;
  download(*this, &element);
  return Scalar::load(&element, dtype());
}

Tensor Tensor::to(Device device) const {
  if (device == this->device()) return *this;
  if (is_quantized(*this)) return quantized_on(*this, device);
  const Tensor host = on_host(*this);
  return autograd::record(
      "to", device.is_cpu() ? host : upload(host.data(), dtype(), shape(), device), {*this}, {},
      [origin = this->device()](const autograd::Backward& backward) {
        return autograd::Gradients{backward.grad().to(origin)};
      });
}

}  // namespace tenfuse
