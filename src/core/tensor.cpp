#include "core/fail.hpp"
#include "core/layout.hpp"
#include "core/tensor_state.hpp"

namespace tenfuse {

Tensor::Tensor(std::shared_ptr<Storage> storage, DType dtype, const Shape& shape,
               const Strides& strides, int64_t byte_offset) {
  if (storage == nullptr) fail<InvalidArgument>("tensor", "the storage is null");
  const ByteRange range = byte_range(shape, strides, dtype);
  if (!range.empty() && (byte_offset % itemsize(dtype) != 0 || byte_offset < -range.first ||
                         byte_offset > storage->bytes() - range.last)) {
    fail<InvalidArgument>("tensor", "a ", dtype, " view of shape ", shape, ", strides ", strides,
                          " and byte offset ", byte_offset, " is misaligned, or outside its ",
                          storage->bytes(), " bytes");
  }
  state_ = std::make_shared<detail::TensorState>(
      std::move(storage), range.empty() ? 0 : byte_offset, dtype, shape, strides);
}

detail::TensorState& Tensor::state() const {
  if (state_ == nullptr) fail<InvalidArgument>("tensor", "an undefined tensor was used");
  return *state_;
}

const Shape& Tensor::shape() const { return state().shape; }
const Strides& Tensor::strides() const { return state().strides; }
DType Tensor::dtype() const { return state().dtype; }
Device Tensor::device() const { return state().storage->device(); }
int64_t Tensor::size() const { return state().size; }
const std::shared_ptr<Storage>& Tensor::storage() const { return state().storage; }
int64_t Tensor::byte_offset() const { return state().byte_offset; }

bool Tensor::is_contiguous() const {
  return size() <= 1 || merged_stride(shape(), strides(), 0, ndim()) == 1;
}

void* Tensor::data() const {
  if (!has_addresses(device())) {
    fail<InvalidArgument>("data", "memory on ", device(),
                          " has no address; copy it with to(\"cpu\")");
  }
  return static_cast<std::byte*>(storage()->handle()) + byte_offset();
}

Tensor Tensor::detach() const {
  Tensor result;
  result.state_ =
      std::make_shared<detail::TensorState>(storage(), byte_offset(), dtype(), shape(), strides());
  return result;
}

}  // namespace tenfuse
