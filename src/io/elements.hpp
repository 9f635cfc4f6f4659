#pragma once

// A tensor's elements, as files store them.

#include <functional>
#include <span>
#include <string_view>

#include "platform/files.hpp"
#include "tenfuse/io.hpp"

namespace tenfuse::io {

struct ElementType {
  std::string_view safetensors_name;
  /// The kind and the size, such as "f4". Empty if NumPy lacks the type.
  std::string_view numpy_name;
  int64_t bytes;
  /// What it is read as, which is another type if `lacking` is set.
  DType dtype;
  /// The name of an integer type that tensors do not have.
  std::string_view lacking{};
};

const ElementType& element_type(DType dtype);
/// The type whose name in `format` is `name`, or null.
const ElementType* find_element_type(std::string_view ElementType::*format, std::string_view name);

struct StoredArray {
  const ElementType* type;
  Shape shape;
  bool big_endian = false;

  int64_t bytes() const { return shape.numel() * type->bytes; }
};

/// Throws FormatError for sizes that no tensor can have.
Shape checked_shape(std::span<const int64_t> sizes);

/// Fills `data` with a file's next `bytes` bytes.
using Read = std::function<void(void* data, int64_t bytes)>;

/// A new row-major tensor on the CPU.
Tensor read_array(const StoredArray& array, const Read& read, const LoadOptions& options);

/// The array at `offset`: within `mapping` if that is not null and kernels can use it there, else
/// read onto `device`.
Tensor read_or_map(const platform::InputFile& file, const std::shared_ptr<std::byte>& mapping,
                   int64_t offset, const StoredArray& array, Device device,
                   const LoadOptions& options);

/// The elements of a tensor on any device, in row-major order.
class HostBytes {
 public:
  explicit HostBytes(const Tensor& x);
  std::string_view view() const;

 private:
  Tensor dense_;
};

inline int64_t stored_bytes(const Tensor& x) { return x.size() * itemsize(x.dtype()); }

}  // namespace tenfuse::io
