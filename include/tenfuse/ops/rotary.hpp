#pragma once

#include <cstdint>
#include <optional>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

struct RotaryOptions {
  /// R, how many of the first features turn: an even number. By default all do.
  std::optional<int64_t> rotary_dim{};
  /// Whether the pairs are (2i, 2i + 1), and not (i, i + R/2).
  bool interleaved = false;
};

/// Turns each pair `(a, b)` of features of a floating `x`, [..., L, D], into
/// `(a * cos - b * sin, b * cos + a * sin)`, rounded once. `cos` and `sin` share a shape that ends
/// in [L, R/2] and has two axes, or as many as `x`, along which it then broadcasts. They may be of
/// any floating dtype. They may also end in [L, R], and give each feature's result its own entries.
///
/// It is one pass over `x` each way, for any strides. The result, and the gradient, have the dtype
/// of `x` and its order of axes in memory. Throws InvalidArgument, ShapeMismatch, DTypeMismatch and
/// DeviceMismatch.
TENFUSE_API Tensor rotary_embedding(const Tensor& x, const Tensor& cos, const Tensor& sin,
                                    const RotaryOptions& options = {});

/// What precedes attention over a cache, in one kernel on CUDA: stores the turned `key` in `keys`
/// and `value` in `values`, and returns the turned `query`. All five are [batch, heads, rows,
/// width] and share a dtype. `cos` and `sin` are the same for every head.
///
/// Row i goes to row `start + i` of the caches. `start` is a number, or an integer tensor with one
/// value, or one for each sequence; a captured step can advance that. The writes are not recorded,
/// and throw as `assign` does. Throws IndexOutOfRange too, on a GPU at the next read.
TENFUSE_API Tensor rotate_and_cache(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const Tensor& cos, const Tensor& sin, const Tensor& keys,
                                    const Tensor& values, const Operand& start,
                                    const RotaryOptions& options = {});

namespace steps {

struct RotaryGradients {
  Tensor x;
  Tensor cos;
  Tensor sin;
};

/// For a host framework's tape. The gradient of `x` is `grad` turned back, with its axes in the
/// order of `strides`, which are those of `x`. Only the other two need `x`, and are undefined if it
/// is.
TENFUSE_API RotaryGradients rotary_backward(const Tensor& grad, const Tensor& x, const Tensor& cos,
                                            const Tensor& sin, const RotaryOptions& options,
                                            const Strides& strides);

}  // namespace steps

}  // namespace tenfuse
