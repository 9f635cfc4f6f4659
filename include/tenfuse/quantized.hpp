#pragma once

#include "tenfuse/quant_format.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Frozen weights in blocks along their last axis. It converts to a Tensor, and so is the weight of
/// `linear`, `mlp`, `gated_mlp`, `embedding`, `grouped_linear`, `moe` and `linear_cross_entropy`,
/// the right operand of a GEMM, and an entry of a state dict. It takes the dtype of the other
/// operand. An op that would read such a Tensor in any other way throws DTypeMismatch.
class TENFUSE_API QuantizedTensor {
 public:
  /// On the memory of `blocks`, which is uint8, has whole blocks along its last axis, and must not
  /// change afterwards. It is copied if it is not contiguous.
  QuantizedTensor(const Tensor& blocks, QuantFormat format);
  /// From a Tensor that `is_quantized`, as `load` gives. Throws DTypeMismatch for another, and
  /// InvalidArgument for a view that is neither contiguous nor the `T` of one, or cuts a block.
  explicit QuantizedTensor(const Tensor& tensor);

  const Shape& shape() const { return tensor_.shape(); }
  Device device() const { return tensor_.device(); }
  QuantFormat format() const;
  int64_t nbytes() const;

  /// The same blocks, with the last two axes swapped.
  QuantizedTensor T() const;
  bool is_transposed() const { return is_transposed_; }
  /// This tensor if it is on `device` already, else a copy there.
  QuantizedTensor to(Device device) const;
  /// The values, which are exact in float32.
  Tensor dequantize(DType dtype = DType::Float32) const;
  /// Its memory as uint8 [..., bytes of a row], whether or not it is transposed.
  Tensor blocks() const;

  operator const Tensor&() const { return tensor_; }

 private:
  Tensor tensor_;
  bool is_transposed_ = false;
};

/// The nearest weights that `format` can hold, on the device of `weight`. They are found on the
/// CPU, and are the same on every machine. Throws ShapeMismatch unless the last axis is whole
/// blocks, and InvalidArgument for a value that is not finite, or is beyond the format's range.
TENFUSE_API QuantizedTensor quantize(const Tensor& weight, QuantFormat format);

/// Whether `x` is defined, and came from a QuantizedTensor.
inline bool is_quantized(const Tensor& x) {
  return x.defined() && x.storage()->blocks() != nullptr;
}

}  // namespace tenfuse
