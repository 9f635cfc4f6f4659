#pragma once

// The loops of a direct convolution. A pixel is `kChunk` floats, one for each of some output
// channels. A term of their sums is one tap of one input channel of their groups.

#include <span>

#include "cpu/matrix.hpp"

namespace tenfuse::cpu {

/// Where each term's pixels lie, one after another.
struct TermLines {
  const float* base;
  std::span<const int64_t> offsets;
  int64_t pixel_step;
  /// Without `spread`: where in an input pixel each output's group starts.
  const int32_t* first_channels;
};

/// A line of `length` pixels for each chunk of outputs and each channel of a group.
struct SpreadLines {
  float* data;
  int64_t length;
  /// In floats.
  int64_t channel_step;
  int64_t chunk_step;
  int64_t group_channels;
  /// For each output, its group's first input channel. They ascend, and fill whole chunks.
  std::span<const int32_t> first_channels;
};

/// Every Matrix is float32, with dense rows.
struct ConvKernels {
  /// Gives each output its inputs from `source`, which has a row for each pixel from `first` on.
  /// The other pixels get zeros. It is null if each vector's outputs are of one group: the kernels
  /// then broadcast their inputs.
  void (*spread)(const Matrix& source, Extent extent, int64_t first, const SpreadLines& lines);
  /// `weights` has a row for each term, and `sums` one for each pixel.
  void (*fprop)(const TermLines& terms, const Matrix& weights, int64_t pixels, const Matrix& sums);
  /// Adds to `d_weights`.
  void (*wgrad)(const TermLines& terms, const Matrix& grads, int64_t pixels,
                const Matrix& d_weights);
};

const ConvKernels& conv_kernels(int64_t group_outputs);

}  // namespace tenfuse::cpu
