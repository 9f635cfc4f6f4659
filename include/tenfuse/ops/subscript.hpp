#pragma once

// Python's `x[key]`, by NumPy's rules.
//
//   subscript(x, {0, Slice{.step = -1}})                 x[0, ::-1]
//   subscript(x, {Ellipsis{}, rows, NewAxis{}})          x[..., rows, None]
//   assign_subscript(x, {x < 0}, 0)                      x[x < 0] = 0

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// `start:stop:step`.
struct Slice {
  std::optional<int64_t> start{};
  std::optional<int64_t> stop{};
  int64_t step = 1;
};
/// A new axis of size 1.
struct NewAxis {};
/// All the axes that the other entries leave over.
struct Ellipsis {};

/// One entry of a key. A tensor holds integer indices, negative ones too, or is a bool mask with
/// the shape of the axes that it stands for. It is on the CPU or on the device of what it indexes.
using Subscript = std::variant<int64_t, Slice, NewAxis, Ellipsis, Tensor>;

/// A view of `x` if the key has no tensor, else a copy. The key's tensors broadcast together, and
/// their axes stand where they do in the key; they come first if anything but an integer parts
/// them. A mask waits for its device. Differentiable. Throws IndexOutOfRange.
TENFUSE_API Tensor subscript(const Tensor& x, const std::vector<Subscript>& key);

/// `assign` to the elements of `target` that `key` picks. Of equal indices the last wins.
TENFUSE_API void assign_subscript(const Tensor& target, const std::vector<Subscript>& key,
                                  const Operand& source);

}  // namespace tenfuse
