#pragma once

// A convolution's kernels. Nothing here validates or records, so call it with gradients off.
//
// Images are [N, H, W, C], with any strides. Filters are
// [groups, outputs of a group, row taps, column taps, channels of a group].

#include <algorithm>
#include <optional>
#include <vector>

#include "expr/derive.hpp"
#include "ops/conv/patches.hpp"
#include "ops/core/check.hpp"

namespace tenfuse::windows {

inline constexpr const char* kOp = "convolution";

/// The epilogue of the sums.
struct Finish {
  /// All that its formula depends on.
  struct Key {
    DType dtype;
    std::optional<Program> program;
    /// The first operand that is not among `Finish::operands`.
    int first_free;

    bool operator==(const Key&) const = default;
    /// Operands 1 to 3 are the bias, the skip and the residual.
    Results results(const Expr& sum) const {
      return program ? with_accumulator(*program, sum) : Results{{sum, dtype}};
    }
  };

  /// These broadcast to the result, or are undefined.
  Tensor bias{};
  Tensor skip{};
  Tensor residual{};
  /// Without one, the sums are stored as they are.
  std::optional<Program> program{};
  /// Its operands after the residual.
  std::vector<Scalar> numbers{};

  /// For a kernel whose accumulator is the sum.
  const Formula& formula(DType dtype) const;
  Key key(DType dtype) const { return {dtype, program, static_cast<int>(4 + numbers.size())}; }
  /// The program's operands, with `first` in the place of the sum.
  std::vector<Operand> operands(const Tensor& first = {}) const {
    std::vector<Operand> all = {first, bias, skip, residual};
    all.insert(all.end(), numbers.begin(), numbers.end());
    return all;
  }
  std::vector<Tensor> allocate(const Shape& shape, const Tensor& like) const;
  /// The same epilogue on `part` of each term that is defined.
  template <class Part>
  Finish on(const Part& part) const {
    const auto of = [&](const Tensor& term) { return term.defined() ? part(term) : term; };
    return {of(bias), of(skip), of(residual), program, numbers};
  }
  Finish spread_to(const Shape& shape) const;
};

template <class Part>
std::vector<Tensor> parts_of(const std::vector<Tensor>& outputs, const Part& part) {
  std::vector<Tensor> parts(outputs.size());
  std::ranges::transform(outputs, parts.begin(), part);
  return parts;
}

/// The outputs of `finish` for the sum over each window, as contiguous images.
std::vector<Tensor> conv_fprop(const Tensor& x, const Tensor& filters, const Geometry& geometry,
                               const Finish& finish = {});
/// The same for the gradient of the images, from that of the sums.
std::vector<Tensor> conv_dgrad(const Tensor& grad, const Tensor& filters, const Geometry& geometry,
                               const Finish& finish);
/// The gradient of the filters from that of the sums.
Tensor conv_wgrad(const Tensor& x, const Tensor& grad, const Geometry& geometry);

/// Whether `kMaxConvIndex` allows a backend's own kernels, which count `copies` of each window.
bool has_small_indices(const Tensor& x, const Shape& filters, const Geometry& geometry,
                       int64_t copies);
/// The most windows of a tile whose band it allows as an implicit GEMM: 0 if not even one.
int64_t most_implicit_windows(const Tensor& x, const Shape& filters, const Geometry& geometry);

// A backend may find the patches as it multiplies them.

/// The order within a patch. Whole runs of channels are much the faster to load, but row-major
/// weights have the taps last, and must then be copied.
enum class Order : uint8_t { ChannelsLast, TapsLast };

/// A stand-in with no memory for all the patches: [groups, N, pixels, taps * channels of a group].
Tensor implicit_patches(const Windowed& band);
/// As `launch_gemm`, where `a`, or else `b`, is a view of those.
void launch_implicit_gemm(const Windowed& band, Order order, bool patches_are_b,
                          const Program& program, const Tensor& a, const Tensor& b,
                          Operands operands, std::span<const Tensor> outputs);

// A backend may have a kernel for narrow groups. Its outputs have any strides, and the terms of
// `finish` their shape.

bool is_direct(const Tensor& x, const Shape& filters, const Geometry& geometry);
void direct_into(const std::vector<Tensor>& outputs, const Tensor& x, const Tensor& filters,
                 const Geometry& geometry, const Finish& finish);
/// The gradient of filters of `shape`.
Tensor direct_filters(const Tensor& x, const Tensor& grad, const Geometry& geometry,
                      const Shape& shape);

// Without one, groups with so few weights that a GEMM would be nearly all overhead take maps.

bool is_depthwise(const Shape& filters);
/// The terms of `finish` are shaped as the outputs.
void depthwise_into(const std::vector<Tensor>& outputs, const Tensor& x, const Tensor& filters,
                    const Geometry& geometry, const Finish& finish);
/// In the `compute_type`, for filters of `shape`.
Tensor depthwise_filters(const Tensor& x, const Tensor& grad, const Geometry& geometry,
                         const Shape& shape);

// A 3x3 kernel over many channels takes fewer multiplications by Winograd's method.

bool suits_winograd(const Tensor& x, const Shape& filters, const Geometry& geometry);
/// `filters` is the filters as [taps * C, outputs]. The terms of `finish` are shaped as the
/// outputs. False if it met a value that is not finite: the plain sum must then fill the outputs.
bool winograd_into(const std::vector<Tensor>& outputs, const Tensor& x, const Tensor& filters,
                   const Geometry& geometry, const Finish& finish);

}  // namespace tenfuse::windows
