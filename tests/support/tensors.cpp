#include "support/tensors.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "support/formats.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::test {
namespace {

int64_t padded(int64_t length, Pitch pitch) {
  if (pitch == Pitch::Odd) return length | 1;
  return pitch == Pitch::Aligned ? length / 16 * 16 + 16 : length;
}

Strides strides_for(Shape shape, Layout layout, Pitch pitch) {
  const bool swapped = layout == Layout::Transposed && shape.size() >= 2;
  if (swapped) std::swap(shape[-1], shape[-2]);
  Strides strides = shape;
  int64_t step = layout == Layout::Stepped ? 2 : layout == Layout::Reversed ? -1 : 1;
  for (int64_t axis = -1; axis >= -shape.size(); --axis) {
    strides[axis] = step;
    step *= std::max<int64_t>(axis == -1 ? padded(shape[axis], pitch) : shape[axis], 1);
  }
  if (swapped) std::swap(strides[-1], strides[-2]);
  if (layout == Layout::Broadcast && !shape.empty()) strides[0] = 0;
  return strides;
}

}  // namespace

std::string_view name(Layout layout) {
  constexpr std::array kNames = {"dense",    "transposed", "stepped",
                                 "reversed", "broadcast",  "offset"};
  return kNames[static_cast<size_t>(layout)];
}

Tensor place(const Array& values, DType dtype, Device device, Layout layout, Pitch pitch) {
  const Strides strides = strides_for(values.shape, layout, pitch);
  const std::vector<int64_t> places = reference::offsets(values.shape, strides);
  const int64_t last = places.empty() ? 0 : places.back();
  const int64_t first = std::max<int64_t>(-last, layout == Layout::Offset ? 1 : 0);
  const int64_t width = itemsize(dtype);
  std::vector<std::byte> bytes((first + std::max<int64_t>(last, 0) + 1) * width, std::byte{0xff});
  for (int64_t i = 0; i < values.size(); ++i) {
    reference::encode(values.values[i], dtype, &bytes[(first + places[i]) * width]);
  }
  const auto storage = allocate_storage(device, std::ssize(bytes));
  backend_for(device).upload(bytes.data(), *storage, 0, std::ssize(bytes));
  return {storage, dtype, values.shape, strides, first * width};
}

std::vector<std::byte> bytes_of(const Tensor& tensor) {
  const std::vector<int64_t> places = reference::offsets(tensor.shape(), tensor.strides());
  if (places.empty()) return {};
  const auto [low, high] = std::ranges::minmax(places);
  const int64_t width = itemsize(tensor.dtype());
  std::vector<std::byte> stored((high - low + 1) * width);
  backend_for(tensor.device())
      .download(*tensor.storage(), tensor.byte_offset() + low * width, stored.data(),
                std::ssize(stored));
  if (tensor.is_contiguous()) return stored;
  std::vector<std::byte> bytes(places.size() * width);
  for (size_t i = 0; i < places.size(); ++i) {
    std::memcpy(&bytes[i * width], &stored[(places[i] - low) * width], width);
  }
  return bytes;
}

Array host(const Tensor& tensor) {
  const std::vector<std::byte> bytes = bytes_of(tensor);
  Array array(tensor.shape(), tensor.dtype());
  for (int64_t i = 0; i < array.size(); ++i) {
    array.values[i] = reference::decode(&bytes[i * itemsize(array.dtype)], array.dtype);
  }
  return array;
}

Tensor Inputs::normal(const Shape& shape, const Draw& draw) {
  const DType dtype = draw.dtype.value_or(dtype_);
  if (dtype == DType::Bool) return uniform(shape, 0, 2, draw);
  if (dtype == DType::UInt8) return uniform(shape, 0, 256, draw);
  if (is_integer(dtype)) return uniform(shape, -128, 128, draw);
  std::vector<double> values(shape.numel());
  for (double& value : values) {
    // The sum of four uniform numbers, centred so that it is never 0.
    const uint64_t bits = next_bits();
    const uint64_t total =
        (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    value = (static_cast<double>(total) - 131070.5) * (std::sqrt(3.0) / 65536 * draw.scale);
  }
  return tensor(shape, values, draw);
}

Tensor Inputs::uniform(const Shape& shape, double low, double high, const Draw& draw) {
  const bool whole = !is_floating(draw.dtype.value_or(dtype_));
  std::vector<double> values(shape.numel());
  for (double& value : values) {
    value = low + (high - low) * static_cast<double>(next_bits() >> 11) * 0x1p-53;
    if (whole) value = std::floor(value);
  }
  return tensor(shape, values, draw);
}

Tensor Inputs::weight(const Shape& shape, Draw draw) {
  draw.scale /= std::sqrt(std::max<int64_t>(shape[-1], 1));
  return normal(shape, draw);
}

Tensor Inputs::tensor(const std::vector<double>& values, const Draw& draw) const {
  return tensor({std::ssize(values)}, values, draw);
}

Tensor Inputs::tensor(const Shape& shape, const std::vector<double>& values,
                      const Draw& draw) const {
  return place(Array(shape, values), draw.dtype.value_or(dtype_), device_, draw.layout, draw.pitch);
}

int64_t Inputs::below(int64_t limit) { return static_cast<int64_t>(next_bits() >> 1) % limit; }

// SplitMix64.
uint64_t Inputs::next_bits() {
  uint64_t bits = state_ += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

}  // namespace tenfuse::test
