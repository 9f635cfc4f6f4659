#pragma once

// The lists of a descriptor that has a program, for a launch that `launch.hpp` does not offer.

#include <vector>

#include "ops/core/launch.hpp"

namespace tenfuse {

View broadcast_view(const Tensor& tensor, const Shape& shape);
inline View whole_view(const Tensor& x) { return broadcast_view(x, x.shape()); }

/// The outputs and then the inputs, broadcast to `shape`, with room for two more.
std::vector<View> gather_views(const char* op, const Program& program, const Shape& shape,
                               Operands operands, std::span<const Tensor> outputs);
std::vector<Scalar> gather_scalars(const char* op, const Program& program, Operands operands);

}  // namespace tenfuse
