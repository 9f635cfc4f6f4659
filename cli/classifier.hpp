#pragma once

#include <string>
#include <vector>

#include "dataset.hpp"

namespace tenfuse::cli {

/// A multi-layer perceptron on pixels scaled to [0, 1]. Its file has the keys of PyTorch's
/// `Sequential(Linear, activation, ..., Linear)`, and the metadata "activation" and "dtype".
class Classifier {
 public:
  /// `widths` run from the pixels to the classes. With a half `dtype` the weights stay float32.
  Classifier(const std::vector<int64_t>& widths, Activation activation, DType dtype, Device device,
             const Generator& generator);
  /// Throws FormatError for a file that `save` could not have written.
  static Classifier load(const std::string& path, Device device);
  void save(const std::string& path) const;

  std::vector<Tensor> parameters() const { return layers_.parameters(); }
  /// For uint8 images; at least float32.
  Tensor logits(const Tensor& images) const;
  /// The share that it gets right.
  double accuracy(const Examples& examples) const;
  void check_takes(const Examples& examples) const {
    examples.check_fits(widths_.front(), widths_.back());
  }

 private:
  std::vector<int64_t> widths_;
  Activation activation_;
  DType dtype_;
  Epilogue scale_pixels_;
  nn::Sequential layers_;
};

}  // namespace tenfuse::cli
