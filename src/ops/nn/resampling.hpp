#pragma once

// A sparse linear map along one axis. Its gradient is its transpose, which is another: both ways
// gather, so nothing is scattered.

#include <cstdint>
#include <span>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Each output is a weighted sum of a few inputs, its taps.
class Resampling {
 public:
  struct Tap {
    int64_t index;
    double weight;
  };

  explicit Resampling(int64_t inputs) : inputs_(inputs) {}

  /// Adds a tap to the next output, in ascending order of index. A weight of 0 is left out, so that
  /// what it would multiply cannot give NaN.
  void add_tap(int64_t index, double weight);
  void end_output() { starts_.push_back(std::ssize(taps_)); }

  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return std::ssize(starts_) - 1; }
  std::span<const Tap> taps(int64_t output) const {
    return {taps_.data() + starts_[output], taps_.data() + starts_[output + 1]};
  }
  /// Whether each output is a copy of one input.
  bool only_copies() const;
  /// Whether the outputs are each input in turn, equally often.
  bool only_repeats() const;
  Resampling transposed() const;

  /// A contiguous tensor of `dtype`. Nothing is recorded, so call it with gradients off.
  Tensor apply(const char* op, const Tensor& x, int64_t axis, DType dtype) const;

 private:
  int64_t inputs_;
  std::vector<Tap> taps_;
  std::vector<int64_t> starts_ = {0};
};

}  // namespace tenfuse
