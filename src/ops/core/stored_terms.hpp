#pragma once

#include <functional>
#include <span>

#include "tenfuse/program.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// For reduced outputs that no kernel has, since `shape` is no single matrix to it: `launch` stores
/// their terms, and a reduction follows. An output that is reduced over rows is one row for all of
/// `shape`, or one for each of its matrices.
void reduce_stored_terms(
    const Program& program, const Shape& shape, std::span<const Tensor> outputs,
    const std::function<void(const Program&, std::span<const Tensor>)>& launch);

}  // namespace tenfuse
