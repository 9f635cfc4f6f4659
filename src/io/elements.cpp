#include "io/elements.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "io/reject.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse::io {
namespace {

static_assert(std::endian::native == std::endian::little, "the formats are little-endian");

constexpr ElementType kTypes[] = {{"F64", "f8", 8, DType::Float64},
                                  {"F32", "f4", 4, DType::Float32},
                                  {"F16", "f2", 2, DType::Float16},
                                  {"BF16", "", 2, DType::BFloat16},
                                  {"F8_E4M3", "", 1, DType::Float8E4M3FN},
                                  {"F8_E5M2", "", 1, DType::Float8E5M2},
                                  {"I64", "i8", 8, DType::Int64},
                                  {"I32", "i4", 4, DType::Int32},
                                  {"I8", "i1", 1, DType::Int8},
                                  {"U8", "u1", 1, DType::UInt8},
                                  {"BOOL", "b1", 1, DType::Bool},
                                  {"I16", "i2", 2, DType::Int32, "int16"},
                                  {"U16", "u2", 2, DType::Int32, "uint16"},
                                  {"U32", "u4", 4, DType::Int64, "uint32"},
                                  {"U64", "u8", 8, DType::Int64, "uint64"}};

template <int Bytes>
void swap_each(uint8_t* data, int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::reverse(data + i * Bytes, data + (i + 1) * Bytes);
}

/// In place. From the last element back, none is overwritten before it is read.
template <class Stored, class Wide>
void widen(uint8_t* data, int64_t count) {
  for (int64_t i = count - 1; i >= 0; --i) {
    Stored stored = 0;
    std::memcpy(&stored, data + i * sizeof(Stored), sizeof(Stored));
    if (!std::in_range<Wide>(stored)) reject("it holds ", stored, ", which int64 cannot");
    const auto wide = static_cast<Wide>(stored);
    std::memcpy(data + i * sizeof(Wide), &wide, sizeof(Wide));
  }
}

}  // namespace

const ElementType& element_type(DType dtype) {
  return *std::ranges::find(kTypes, dtype, &ElementType::dtype);
}

const ElementType* find_element_type(std::string_view ElementType::*format, std::string_view name) {
  const ElementType* type = std::ranges::find(kTypes, name, format);
  return name.empty() || type == std::end(kTypes) ? nullptr : type;
}

Shape checked_shape(std::span<const int64_t> sizes) {
  try {
    const Shape shape(sizes);
    shape.numel();
    return shape;
  } catch (const InvalidArgument& error) {
    reject("it has a bad ", error.what());
  }
}

Tensor read_array(const StoredArray& array, const Read& read, const LoadOptions& options) {
  const ElementType& type = *array.type;
  if (!type.lacking.empty() && !options.widen) {
    reject("it has the unsupported dtype ", type.lacking, "; with widen on, it is read as ",
           type.dtype);
  }
  const Tensor x = empty(array.shape, {.dtype = type.dtype});
  const int64_t count = x.size();
  if (count == 0) return x;
  auto* data = static_cast<uint8_t*>(x.data());
  read(data, array.bytes());
  if (array.big_endian) {
    if (type.bytes == 2) swap_each<2>(data, count);
    if (type.bytes == 4) swap_each<4>(data, count);
    if (type.bytes == 8) swap_each<8>(data, count);
  }
  if (type.lacking == "int16") widen<int16_t, int32_t>(data, count);
  if (type.lacking == "uint16") widen<uint16_t, int32_t>(data, count);
  if (type.lacking == "uint32") widen<uint32_t, int64_t>(data, count);
  if (type.lacking == "uint64") widen<uint64_t, int64_t>(data, count);
  // Any byte but 0 is true in a file, while the kernels expect 1.
  if (type.dtype == DType::Bool) {
    std::transform(data, data + count, data, [](uint8_t byte) { return byte != 0; });
  }
  return x;
}

Tensor read_or_map(const platform::InputFile& file, const std::shared_ptr<std::byte>& mapping,
                   int64_t offset, const StoredArray& array, Device device,
                   const LoadOptions& options) {
  const ElementType& type = *array.type;
  if (mapping != nullptr && type.lacking.empty() && type.dtype != DType::Bool &&
      array.bytes() > 0 && offset % type.bytes == 0) {
    // A storage each, or a write to one tensor would count as a write to all that backward saved.
    return from_memory(mapping.get() + offset, type.dtype, array.shape,
                       contiguous_strides(array.shape), device, mapping);
  }
  const auto read = [&](void* data, int64_t bytes) { file.read(offset, data, bytes); };
  return read_array(array, read, options).to(device);
}

HostBytes::HostBytes(const Tensor& x) : dense_(contiguous(x.detach().to(Device()))) {}

std::string_view HostBytes::view() const {
  return {static_cast<const char*>(dense_.data()), static_cast<size_t>(stored_bytes(dense_))};
}

}  // namespace tenfuse::io
