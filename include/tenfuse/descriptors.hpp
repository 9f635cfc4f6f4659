#pragma once

// What the ops layer asks of a backend. A descriptor is already validated: all its views are on
// the backend's device, no output is empty, and an output either shares no memory with anything
// else or is the very same view as an input (never `a` or `b` of a GEMM). Views have any
// strides, zero and negative too, and are aligned to their element size and to nothing more.

#include <cstddef>
#include <span>

#include "tenfuse/gemm_sku.hpp"
#include "tenfuse/program.hpp"
#include "tenfuse/shape.hpp"
#include "tenfuse/storage.hpp"

namespace tenfuse {

/// A tensor as a backend sees it.
struct View {
  Storage* storage = nullptr;
  int64_t byte_offset = 0;
  DType dtype = DType::Float32;
  Shape shape{};
  Strides strides{};

  /// The first element's address, on a backend whose handles are addresses.
  std::byte* data() const { return static_cast<std::byte*>(storage->handle()) + byte_offset; }
};

/// Runs `program` once per element of `shape`.
///
/// Every view has that shape, broadcast by zero strides. Axes are merged as far as possible, the
/// first output's smallest stride comes last, and there is at least one axis. With a reduced output
/// there are exactly two; that output is dense, and has stride 0 along the axis that it reduces.
struct MapDesc {
  Program program;
  Shape shape{};
  std::span<const View> inputs{};
  std::span<const Scalar> scalars{};
  std::span<const View> outputs{};
};

/// Runs `program` once per element of `a @ b`, which is accumulated in `compute_type(a.dtype)` and
/// is the input whose source is `InputSource::Accumulator`.
///
/// `a` is [batch..., m, k] and `b` is [batch..., k, n], of one dtype other than bool; `k` may be 0.
/// Inputs and outputs are [batch..., m, n]. All are broadcast by zero strides. Batch axes are
/// merged, into m too, as far as possible, so there is usually none or one. With a reduced output
/// there is none, and that output is as in a MapDesc.
///
/// If the backend `reads_blocks`, the storage of `b` may stand for blocks. One of its last two axes
/// then has stride 1 and is whole blocks, and no other stride is negative or cuts a block.
struct GemmDesc {
  Program program;
  View a{};
  View b{};
  std::span<const View> inputs{};
  std::span<const Scalar> scalars{};
  std::span<const View> outputs{};
  GemmPreference preference{};
  /// Sizes that only the device knows: each has no storage, or is one int32 that is a multiple of
  /// `kLiveGranule`, or the whole size. There is then no batch. A backend heeds both or neither.
  ///
  /// Rows from `live_m` on may be skipped: such a row of a matrix output is either right or left as
  /// it was, and its reduced outputs are unspecified. No output is then reduced over rows.
  View live_m{};
  /// Terms from `live_k` on, which is positive, are zero wherever `live_m` is not heeded.
  View live_k{};

  static constexpr int64_t kLiveGranule = 256;

  int64_t m() const { return a.shape[-2]; }
  int64_t n() const { return b.shape[-1]; }
  int64_t k() const { return a.shape[-1]; }
  Shape batch_shape() const { return a.shape.range(0, a.shape.size() - 2); }
};

/// Quantized weights and their values. `blocks` is uint8 [count, bytes of a block], at an even
/// address unless a block's size is odd, and `values` floating [count, weights of a block]. Both
/// are contiguous.
struct BlocksDesc {
  QuantFormat format{};
  View blocks{};
  View values{};
};

/// `output = (input - mean) * scale * weight + bias` on each row of [rows, extent], where `scale`
/// is `1 / sqrt(mean((input - mean)²) + eps)`. Unless `centered`, `mean` is taken as 0.
///
/// The four share a dtype: float64, float32, float16 or bfloat16. `weight` and `bias` are [extent],
/// or have no storage. `statistics`, in that dtype's `compute_type`, is [rows, 3] and gets
/// `origin`, `scale` and `rest`, or has no storage. `mean` is `origin + rest`, since one number
/// would round away the spread of large, close values. Outputs are contiguous.
struct NormDesc {
  View input{};
  View weight{};
  View bias{};
  View output{};
  View statistics{};
  double eps = 0;
  bool centered = true;
};

/// The gradient for a NormDesc's input. With `g = grad * weight` and `u = (input - mean) * scale`,
/// `result = scale * (g - mean(g) - u * mean(g * u))`, without `mean(g)` unless `centered`. The
/// views are as there, and `statistics` is read.
struct NormBackwardDesc {
  View grad{};
  View input{};
  View weight{};
  View statistics{};
  View result{};
  bool centered = true;
};

// The rest work along the middle axis of views [outer, extent, inner]. Outputs are contiguous.

/// `output` is [outer, 1, inner], and extent is at least 1. Its dtype is the input's or that
/// dtype's `compute_type`; a sum or product of integers or bools is an int64. NaN wins Max and Min.
struct ReduceDesc {
  ReduceOp op = ReduceOp::Sum;
  View input{};
  View output{};
};

/// `output` is int64 [outer, 1, inner]: the first NaN, else the first of the largest.
struct ArgmaxDesc {
  View input{};
  View output{};
};

/// Both views share a shape and a dtype: float64, float32, float16 or bfloat16.
struct SoftmaxDesc {
  View input{};
  View output{};
  bool log = false;
};

/// `result = output * (grad - sum(grad * output))`, or with `log`,
/// `result = grad - exp(output) * sum(grad)`. All views share a shape and a dtype.
struct SoftmaxBackwardDesc {
  View grad{};
  View output{};
  View result{};
  bool log = false;
};

/// `output[o, j, i]` is the sum, or the product, of `input[o, 0..j, i]`, combined in an order that
/// depends on the shape alone. The views share a shape, and a dtype that is its own `compute_type`.
struct ScanDesc {
  View input{};
  View output{};
  bool product = false;
};

/// `indices` is int64 [outer, k, inner], with k from 1 to extent. `indices[o, :, i]` lists the
/// first k positions of `input[o, :, i]` in ascending order of value. Equal values, the two zeros
/// among them, keep their order, also with `descending`. NaN is the largest. The input's dtype is
/// its own `compute_type`.
struct ArgsortDesc {
  View input{};
  View indices{};
  bool descending = false;
};

/// `output[o, j, i] = input[o, indices[o, j, i], i]`, for any dtype.
///
/// `indices` is int64 or int32 and has the output's shape, usually by zero strides along outer and
/// inner. An index outside [0, extent) touches no memory, and raises IndexOutOfRange in the name of
/// `op` (a literal), at once or from the next `download` or `synchronize`.
struct IndexSelectDesc {
  const char* op = "index_select";
  View input{};
  View indices{};
  View output{};
};

/// `target[o, indices[o, j, i], i] += source[o, j, i]`, in order of j. `indices` is as above, with
/// the shape of `source`, which is not empty. Both have one dtype, and it is its own
/// `compute_type`.
struct IndexAddDesc {
  const char* op = "index_add";
  View target{};
  View indices{};
  View source{};
};

}  // namespace tenfuse
