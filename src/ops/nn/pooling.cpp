#include "tenfuse/ops/pooling.hpp"

#include <algorithm>

#include "ops/core/check.hpp"
#include "ops/nn/axis_pool.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

using windows::AxisPool;
using windows::Slide;

/// Sees images with their axes in the order of their memory, which the results then have too.
class ImageOrder {
 public:
  ImageOrder(const char* op, const Tensor& x) : op_(op) {
    check_defined(op, {x});
    if ((x.ndim() != 3 && x.ndim() != 4) || x.shape()[-2] == 0 || x.shape()[-1] == 0) {
      fail<ShapeMismatch>(op, "the input is ", x.shape(),
                          "; it must be [N, C, H, W] or [C, H, W], with H and W of at least 1");
    }
    is_batch_ = x.ndim() == 4;
    channels_last_ = windows::is_channels_last(batched(x));
  }

  Tensor enter(const Tensor& x) const {
    return channels_last_ ? windows::channels_last(batched(x)) : batched(x);
  }
  Tensor leave(const Tensor& y) const {
    const Tensor batch = channels_last_ ? windows::channels_first(y) : y;
    return is_batch_ ? batch : squeeze(batch, 0);
  }

  /// The pools down the rows, and along the columns.
  std::array<AxisPool, 2> pools(const std::array<Slide, 2>& slides) const {
    const int64_t rows = channels_last_ ? 1 : 2;
    return {AxisPool{op_, rows, slides[0]}, AxisPool{op_, rows + 1, slides[1]}};
  }

 private:
  Tensor batched(const Tensor& x) const { return is_batch_ ? x : expand_dims(x, 0); }

  const char* op_;
  bool is_batch_;
  bool channels_last_;
};

template <class Options>
std::array<Slide, 2> plan_pool(const char* op, const Tensor& x, const PerAxis& kernel_size,
                               const Options& options) {
  const PerAxis& stride = options.stride.values.empty() ? kernel_size : options.stride;
  const std::array<Slide, 2> slides = windows::plan_slides(
      op, x.shape(), 2,
      {kernel_size, stride, options.padding, options.dilation, options.ceil_mode});
  for (const Slide& slide : slides) {
    if (slide.before >= slide.span() || slide.after >= slide.span()) {
      fail<InvalidArgument>(op, "padding is ", std::max(slide.before, slide.after),
                            "; it must be less than the ", slide.span(), " that a window spans");
    }
  }
  return slides;
}

PooledMaxima max_pool(const Tensor& x, const PerAxis& kernel_size, const MaxPoolOptions& options,
                      bool with_indices) {
  constexpr const char* kOp = "max_pool2d";
  const ImageOrder order(kOp, x);
  if (!is_integer(x.dtype())) check_floating(kOp, x);
  const auto [down, across] = order.pools(plan_pool(kOp, x, kernel_size, options));
  // Along each row first, so that a tie goes to the first element in row-major order.
  const AxisPool::Maxima in_rows = across.maxima(order.enter(x), with_indices);
  const AxisPool::Maxima in_windows = down.maxima(in_rows.values, with_indices);
  if (!with_indices) return {order.leave(in_windows.values), {}};

  const Shape plane = x.shape().range(x.ndim() - 2, x.ndim());
  const Tensor labels = reshape(arange(0, plane.numel(), 1, {.device = x.device()}), plane);
  const Tensor of_rows =
      across.gather(order.enter(broadcast_to(labels, x.shape())), DType::Int64, in_rows.choice);
  return {order.leave(in_windows.values),
          order.leave(down.gather(of_rows, DType::Int64, in_windows.choice))};
}

// Whole rows are added first: they are dense in either layout.
Tensor average(const Tensor& x, const ImageOrder& order, const AxisPool& down,
               const AxisPool& across) {
  return order.leave(
      across.gather(down.gather(order.enter(x), compute_type(x.dtype())), x.dtype()));
}

}  // namespace

Tensor max_pool2d(const Tensor& x, const PerAxis& kernel_size, const MaxPoolOptions& options) {
  return max_pool(x, kernel_size, options, false).values;
}

PooledMaxima max_pool2d_with_indices(const Tensor& x, const PerAxis& kernel_size,
                                     const MaxPoolOptions& options) {
  return max_pool(x, kernel_size, options, true);
}

Tensor avg_pool2d(const Tensor& x, const PerAxis& kernel_size, const AvgPoolOptions& options) {
  constexpr const char* kOp = "avg_pool2d";
  const ImageOrder order(kOp, x);
  check_floating(kOp, x);
  if (options.divisor_override == 0) fail<InvalidArgument>(kOp, "divisor_override must not be 0");
  auto [down, across] = order.pools(plan_pool(kOp, x, kernel_size, options));
  down.counts_padding = across.counts_padding = options.count_include_pad;
  if (options.divisor_override) {
    down.divisor = 1;
    across.divisor = options.divisor_override;
  }
  return average(x, order, down, across);
}

Tensor adaptive_avg_pool2d(const Tensor& x, const PerAxis& output_size) {
  constexpr const char* kOp = "adaptive_avg_pool2d";
  const ImageOrder order(kOp, x);
  check_floating(kOp, x);
  const Shape counts = windows::for_each_axis(kOp, "output_size", output_size, 2, 0);
  auto [down, across] =
      order.pools({Slide{x.shape()[-2], counts[0]}, Slide{x.shape()[-1], counts[1]}});
  down.is_adaptive = across.is_adaptive = true;
  return average(x, order, down, across);
}

}  // namespace tenfuse
