#pragma once

// A convolution's kernels. Nothing here validates or records, so call it with gradients off.
//
// Images are [N, H, W, C], with any strides. Filters are
// [groups, outputs of a group, row taps, column taps, channels of a group].

#include <vector>

#include "expr/compile.hpp"
#include "ops/conv/patches.hpp"

namespace tenfuse::windows {

/// `activation(sum + bias + skip) + residual`.
struct Finish {
  /// All that its formula depends on.
  struct Key {
    DType dtype;
    Activation activation;
    bool bias, skip, residual, keep;

    bool operator==(const Key&) const = default;
    /// Operands 1 to 3 are the bias, the skip and the residual.
    Results results(const Expr& sum) const;
  };

  /// These broadcast to the result, or are undefined.
  Tensor bias{};
  Tensor skip{};
  Tensor residual{};
  Activation activation = Activation::None;
  /// Whether there is a second result: the value that the activation's gradient reads.
  bool keep = false;

  Key key(DType dtype) const {
    return {dtype, activation, bias.defined(), skip.defined(), residual.defined(), keep};
  }
};

/// The finished sums over each window, as contiguous images.
std::vector<Tensor> correlate(const Tensor& x, const Tensor& filters, const Geometry& geometry,
                              const Finish& finish = {});
/// The gradient of the images from that of the sums.
Tensor correlate_back(const Tensor& grad, const Tensor& filters, const Geometry& geometry);
/// The gradient of the filters from that of the sums.
Tensor correlate_filters(const Tensor& x, const Tensor& grad, const Geometry& geometry);

// Groups with so few weights that a matrix product would be nearly all overhead take maps instead.

bool is_depthwise(const Shape& filters);
/// The terms of `finish` are shaped as the outputs.
void depthwise_into(const std::vector<Tensor>& outputs, const Tensor& x, const Tensor& filters,
                    const Geometry& geometry, const Finish& finish);
/// In the `compute_type`, for filters of `shape`.
Tensor depthwise_filters(const Tensor& x, const Tensor& grad, const Geometry& geometry,
                         const Shape& shape);

// A 3x3 kernel over many channels takes fewer products by Winograd's method.

bool suits_winograd(const Tensor& x, const Shape& filters, const Geometry& geometry);
/// `factor` is the filters as [taps * C, outputs]. The terms of `finish` are shaped as the outputs.
void winograd_into(const std::vector<Tensor>& outputs, const Tensor& x, const Tensor& factor,
                   const Geometry& geometry, const Finish& finish);

}  // namespace tenfuse::windows
