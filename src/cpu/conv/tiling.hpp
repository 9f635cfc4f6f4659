#pragma once

// How a direct convolution is cut into tasks. It follows from the shapes, the hardware and
// `most_tasks`. For the weights' gradient, which sums over tasks, that must not follow the threads.

#include "cpu/kernels/conv.hpp"
#include "tenfuse/conv_descriptors.hpp"

namespace tenfuse::cpu {

/// Part of one row of one image's results: its `region` has a row for each pixel, and a column for
/// each output channel.
struct Strip {
  int64_t image = 0;
  int64_t row = 0;
  Region region{};
};

/// A task takes one block of the output channels through one split of all the strips.
class ConvTiling {
 public:
  ConvTiling(const View& inputs, const Shape& filters, ConvAxis down, ConvAxis across,
             const Shape& results, int64_t most_tasks);

  int64_t tasks() const { return splits * blocks; }
  int64_t split_of(int64_t task) const { return task / blocks; }
  bool spreads() const { return kernels.spread != nullptr; }
  /// A rough cost, on one core.
  double cycles() const;

  /// Calls `visit(strip)` for a task's strips, down each piece of each image.
  template <class Visit>
  void for_each_strip(int64_t task, const Visit& visit) const {
    const int64_t output = task % blocks * block_outputs, split = split_of(task);
    const int64_t each = strips_ / splits, longer = strips_ % splits;
    const int64_t first = split * each + std::min(split, longer);
    for (int64_t index = first; index < first + each + (split < longer ? 1 : 0); ++index) {
      const int64_t piece = index / height, pixel = piece % pieces_ * strip_pixels;
      const Extent extent = {std::min(strip_pixels, width - pixel),
                             std::min(block_outputs, outputs - output)};
      visit(Strip{piece / pieces_, index % height, {pixel, output, extent}});
    }
  }

  const View& images;
  const ConvAxis rows, columns;
  const int64_t row_taps, column_taps, group_channels, group_outputs, terms;
  /// Of the results.
  const int64_t height, width, outputs;
  const ConvKernels& kernels;

  int64_t strip_pixels = 0;
  /// Column taps that are `phases` apart read the same input pixels, `shift` windows apart, so each
  /// phase of an input row is packed once, as a line of `line_pixels`.
  int64_t phases = 0, shift = 0, line_pixels = 0;
  int64_t block_outputs = 0, blocks = 0, splits = 0;

 private:
  /// Sets the phases for strips of `pixels`, and returns the bytes packed for a chunk of outputs.
  int64_t plan_lines(int64_t pixels);

  int64_t pieces_ = 0, strips_ = 0;
};

}  // namespace tenfuse::cpu
