#pragma once

#include <cstdint>
#include <optional>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The rows `indices` (int64 or int32, of any shape) of the matrix `weight`. Row `padding_idx`,
/// which may count from the end, gets no gradient. An index outside the table throws
/// IndexOutOfRange: on a GPU, at the next read of a result at the latest.
TENFUSE_API Tensor embedding(const Tensor& indices, const Tensor& weight,
                             std::optional<int64_t> padding_idx = {});

}  // namespace tenfuse
