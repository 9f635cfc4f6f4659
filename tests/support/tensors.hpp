#pragma once

// Tensors to and from the host. Only bytes cross the seam, so no kernel takes part in making a
// test's inputs or in reading its results.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "support/reference.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::test {

using reference::Array;

/// How a tensor lies in its storage. The gaps hold NaN, or ones in every bit, to expose a kernel
/// that reads them.
enum class Layout : uint8_t {
  Dense,
  Transposed,  ///< The last two axes are swapped in memory.
  Stepped,     ///< Every second element of the last axis.
  Reversed,    ///< Every stride is negative.
  Broadcast,   ///< The first axis has stride 0, so it repeats its last entry.
  Offset,      ///< Dense, one element into the storage.
};

inline constexpr std::array kLayouts = {Layout::Dense,    Layout::Transposed, Layout::Stepped,
                                        Layout::Reversed, Layout::Broadcast,  Layout::Offset};

std::string_view name(Layout layout);

/// The leading dimension: the step from one run of the innermost axis to the next.
enum class Pitch : uint8_t { Tight, Odd, Aligned };

Tensor place(const Array& values, DType dtype, Device device = {}, Layout layout = Layout::Dense,
             Pitch pitch = Pitch::Tight);

/// The elements' bytes in row-major order.
std::vector<std::byte> bytes_of(const Tensor& tensor);
Array host(const Tensor& tensor);

/// What `Inputs` draws.
struct Draw {
  std::optional<DType> dtype{};
  Layout layout = Layout::Dense;
  Pitch pitch = Pitch::Tight;
  double scale = 1;
};

/// Seeded tensors, the same on every platform.
class Inputs {
 public:
  explicit Inputs(DType dtype = DType::Float32, Device device = {}, uint64_t seed = 1)
      : dtype_(dtype), device_(device), state_(seed) {}

  /// Bell-shaped, of deviation `scale`. An integer dtype gets values that fill 8 bits.
  Tensor normal(const Shape& shape, const Draw& draw = {});
  /// In [low, high), rounded down for an integer dtype.
  Tensor uniform(const Shape& shape, double low, double high, const Draw& draw = {});
  /// Normal, scaled by the root of its last size, so that `linear` keeps its input's size.
  Tensor weight(const Shape& shape, Draw draw = {});
  /// One axis of the given values, rounded to the dtype.
  Tensor tensor(const std::vector<double>& values, const Draw& draw = {}) const;
  Tensor tensor(const Shape& shape, const std::vector<double>& values, const Draw& draw = {}) const;
  /// In [0, limit).
  int64_t below(int64_t limit);

 private:
  uint64_t next_bits();

  DType dtype_;
  Device device_;
  uint64_t state_;
};

}  // namespace tenfuse::test
