#include "ops/core/quantized.hpp"

#include "backend/dispatch.hpp"
#include "core/block_layout.hpp"
#include "ops/core/check.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr const char* kQuantized = "QuantizedTensor";

const Blocks& blocks_of(const Tensor& x) { return *x.storage()->blocks(); }
const BlockLayout& layout_of(const Tensor& x) { return layout_of(blocks_of(x).format); }

Tensor view_of(Blocks blocks, const Tensor& like, DType dtype) {
  const auto scaled = [&](int64_t bytes) {
    return bytes / itemsize(like.dtype()) * itemsize(dtype);
  };
  return {std::make_shared<Storage>(std::move(blocks), scaled(like.storage()->bytes())), dtype,
          like.shape(), like.strides(), scaled(like.byte_offset())};
}

Shape with_last(Shape shape, int64_t size) {
  shape[-1] = size;
  return shape;
}

BlocksDesc describe(const Tensor& blocks, QuantFormat format, const Tensor& values) {
  const BlockLayout& layout = layout_of(format);
  const auto matrix = [count = blocks.size() / layout.bytes](const Tensor& x, int64_t width) {
    return View{x.storage().get(), x.byte_offset(), x.dtype(), {count, width}, {width, 1}};
  };
  return {format, matrix(blocks, layout.bytes), matrix(values, layout.size)};
}

/// Whether the float16 scales in `blocks` would be misaligned.
bool is_misaligned(const Tensor& blocks, const BlockLayout& layout) {
  const auto address = blocks.device().is_cpu() ? reinterpret_cast<uintptr_t>(blocks.data())
                                                : static_cast<uintptr_t>(blocks.byte_offset());
  return layout.scale == BlockScale::Float16 && address % 2 != 0;
}

}  // namespace

Tensor quantized_as(const Tensor& x, DType dtype) {
  if (!is_floating(dtype) || itemsize(dtype) == 1)
    fail<DTypeMismatch>("astype", "a quantized tensor cannot stand for ", dtype);
  return dtype == x.dtype() ? x : view_of(blocks_of(x), x, dtype);
}

Tensor quantized_on(const Tensor& x, Device device) {
  const Blocks& blocks = blocks_of(x);
  const int64_t bytes =
      x.storage()->bytes() / itemsize(x.dtype()) / layout_of(x).size * layout_of(x).bytes;
  const Tensor copy =
      Tensor(blocks.storage, DType::UInt8, {bytes}, {1}, blocks.byte_offset).to(device);
  return view_of({blocks.format, copy.storage(), copy.byte_offset()}, x, x.dtype());
}

void check_dense(const char* op, const Tensor& x) {
  if (!is_quantized(x)) return;
  fail<DTypeMismatch>(op, "a tensor of shape ", x.shape(), " is ", layout_of(x).name,
                      ", and only a weight can be quantized; dequantize it");
}

QuantizedTensor::QuantizedTensor(const Tensor& blocks, QuantFormat format) {
  const BlockLayout& layout = layout_of(format);
  check_defined(kQuantized, {blocks});
  check_same_dtype(kQuantized, "blocks", blocks, DType::UInt8);
  if (blocks.ndim() == 0 || blocks.shape()[-1] % layout.bytes != 0) {
    fail<ShapeMismatch>(kQuantized, "blocks is ", blocks.shape(), "; for ", layout.name,
                        " its last axis must be a multiple of ", layout.bytes);
  }
  const Tensor dense = is_misaligned(blocks, layout) ? clone(blocks) : contiguous(blocks);
  const Shape shape = with_last(blocks.shape(), blocks.shape()[-1] / layout.bytes * layout.size);
  tensor_ = {std::make_shared<Storage>(Blocks{format, dense.storage(), dense.byte_offset()},
                                       shape.numel() * itemsize(DType::Float32)),
             DType::Float32, shape, contiguous_strides(shape)};
}

QuantizedTensor::QuantizedTensor(const Tensor& tensor) : tensor_(tensor) {
  check_defined(kQuantized, {tensor});
  if (!is_quantized(tensor))
    fail<DTypeMismatch>(kQuantized, "the tensor is ", tensor.dtype(), "; call quantize");
  const int64_t size = layout_of(tensor).size;
  // A single row is contiguous either way round.
  is_transposed_ = tensor.ndim() > 1 && (!tensor.is_contiguous() || tensor.shape()[-1] % size != 0);
  const Tensor rows = is_transposed_ ? matrix_transpose(tensor) : tensor;
  if (rows.ndim() == 0 || !rows.is_contiguous() || rows.shape()[-1] % size != 0 ||
      rows.byte_offset() % (size * itemsize(rows.dtype())) != 0) {
    fail<InvalidArgument>(kQuantized, "a view of shape ", tensor.shape(), " and strides ",
                          tensor.strides(), " has gaps, or cuts its blocks of ", size);
  }
}

QuantFormat QuantizedTensor::format() const { return blocks_of(tensor_).format; }

int64_t QuantizedTensor::nbytes() const {
  return tensor_.size() / block_size(format()) * block_bytes(format());
}

QuantizedTensor QuantizedTensor::T() const { return QuantizedTensor(matrix_transpose(tensor_)); }

QuantizedTensor QuantizedTensor::to(Device device) const {
  return QuantizedTensor(tensor_.to(device));
}

Tensor QuantizedTensor::blocks() const {
  const Tensor rows = is_transposed_ ? matrix_transpose(tensor_) : tensor_;
  const BlockLayout& layout = layout_of(rows);
  const Shape shape = with_last(rows.shape(), rows.shape()[-1] / layout.size * layout.bytes);
  const int64_t skipped = rows.byte_offset() / itemsize(rows.dtype()) / layout.size * layout.bytes;
  return {blocks_of(rows).storage, DType::UInt8, shape, contiguous_strides(shape),
          blocks_of(rows).byte_offset + skipped};
}

Tensor QuantizedTensor::dequantize(DType dtype) const {
  if (!is_floating(dtype) || itemsize(dtype) == 1) {
    fail<DTypeMismatch>("dequantize", "the dtype is ", dtype,
                        "; it must be float32, float64, float16 or bfloat16");
  }
  if (is_transposed_) return matrix_transpose(T().dequantize(dtype));
  Tensor values = empty(shape(), {.dtype = dtype, .device = device()});
  if (values.size() > 0) dispatch_dequantize(describe(blocks(), format(), values));
  return values;
}

QuantizedTensor quantize(const Tensor& weight, QuantFormat format) {
  constexpr const char* kOp = "quantize";
  const BlockLayout& layout = layout_of(format);
  check_floating(kOp, weight);
  if (weight.ndim() == 0 || weight.shape()[-1] % layout.size != 0) {
    fail<ShapeMismatch>(kOp, "the weight is ", weight.shape(), "; for ", layout.name,
                        " its last axis must be a multiple of ", layout.size);
  }
  const Tensor values = contiguous(weight.detach().to(Device()));
  const Tensor blocks =
      empty(with_last(weight.shape(), weight.shape()[-1] / layout.size * layout.bytes),
            {.dtype = DType::UInt8});
  try {
    if (blocks.size() > 0) backend_for(Device()).quantize(describe(blocks, format, values));
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>(kOp, "the weight of shape ", weight.shape(), " holds ", error.what());
  }
  return QuantizedTensor(
      quantized_as(QuantizedTensor(blocks.to(weight.device()), format), weight.dtype()));
}

}  // namespace tenfuse
