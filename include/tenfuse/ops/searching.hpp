#pragma once

// Indices are int64.

#include <cstdint>
#include <optional>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The index of the first NaN, else of the first smallest; with no axis, in row-major order.
TENFUSE_API Tensor argmin(const Tensor& x, std::optional<int64_t> axis = {}, bool keepdims = false);

/// For each axis of `x`, the indices of the elements that are not zero, in row-major order. Waits
/// for the device.
TENFUSE_API std::vector<Tensor> nonzero(const Tensor& x);

/// Whether a value goes before those that equal it, or after them.
enum class SearchSide : uint8_t { Left, Right };

/// Where each of `x2` would be inserted to keep the vector `x1` in the order of `sort`. If `x1` is
/// not in that order, `sorter` must be its `argsort`.
TENFUSE_API Tensor searchsorted(const Tensor& x1, const Operand& x2,
                                SearchSide side = SearchSide::Left, const Tensor& sorter = {});

}  // namespace tenfuse
