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
  /// A checkpoint adds the `training` state, under "training.", and its settings.
  void save(const std::string& path, const TensorMap& training = {}, Metadata settings = {}) const;
  /// Takes the weights from the tensors of such a file, and returns the training state.
  TensorMap restore(const TensorMap& file) const;

  DType dtype() const { return dtype_; }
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
