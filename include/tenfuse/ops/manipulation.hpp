#pragma once

// Joining, cutting and rearranging. All of these are differentiable. A negative axis counts from
// the end; one that is out of range or repeated throws InvalidArgument.

#include <cstdint>
#include <optional>
#include <vector>

#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The tensors one after another along `axis`, in their promoted dtype. They must agree on every
/// other axis, or it throws ShapeMismatch.
TENFUSE_API Tensor concat(const std::vector<Tensor>& arrays, int64_t axis = 0);
/// Tensors of one shape as the entries of a new axis.
TENFUSE_API Tensor stack(const std::vector<Tensor>& arrays, int64_t axis = 0);
/// The entries moved `shift` places up each axis, and around its end. One shift serves all the axes
/// named. With no axis, they move in row-major order.
TENFUSE_API Tensor roll(const Tensor& x, const Shape& shift, const Axes& axis = Axes::all());
/// The whole of `x`, so many times along each axis. The shorter of `repetitions` and the shape gets
/// leading ones.
TENFUSE_API Tensor tile(const Tensor& x, const Shape& repetitions);
/// Each entry along `axis` so many times, or with no axis each element in row-major order.
/// `repeats` is an integer, or an integer vector with one for each entry, which waits for the
/// device.
TENFUSE_API Tensor repeat(const Tensor& x, const Operand& repeats,
                          std::optional<int64_t> axis = {});

// The rest give views.

/// Pieces of `size` entries along `axis`; the last may be shorter.
TENFUSE_API std::vector<Tensor> split(const Tensor& x, int64_t size, int64_t axis = 0);
/// Pieces of these `sizes`, which must add up to the axis.
TENFUSE_API std::vector<Tensor> split(const Tensor& x, const std::vector<int64_t>& sizes,
                                      int64_t axis = 0);
/// Each entry along `axis`, which is dropped.
TENFUSE_API std::vector<Tensor> unstack(const Tensor& x, int64_t axis = 0);
/// Merges the axes from `start_axis` to `end_axis`, both included. A copy if `reshape` needs one.
TENFUSE_API Tensor flatten(const Tensor& x, int64_t start_axis = 0, int64_t end_axis = -1);
/// Drops axes of size 1: those named, or with `Axes::all()` each that there is.
TENFUSE_API Tensor squeeze(const Tensor& x, const Axes& axis);
/// Reverses the order of the entries along each axis.
TENFUSE_API Tensor flip(const Tensor& x, const Axes& axis = Axes::all());
/// Moves each `source` axis to its `destination`. The others keep their order.
TENFUSE_API Tensor moveaxis(const Tensor& x, const Axes& source, const Axes& destination);
/// The elements [i, i + offset] of two axes, which are dropped, as a new last axis.
TENFUSE_API Tensor diagonal(const Tensor& x, int64_t offset = 0, int64_t axis1 = 0,
                            int64_t axis2 = 1);
/// Each tensor, broadcast to the shape of their sum. Throws BroadcastIncompatible.
TENFUSE_API std::vector<Tensor> broadcast_arrays(const std::vector<Tensor>& arrays);

}  // namespace tenfuse
