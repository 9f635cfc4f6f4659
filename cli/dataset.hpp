#pragma once

#include <string>

#include "tenfuse/tenfuse.hpp"

namespace tenfuse::cli {

/// Images and their classes, from a pair of IDX files.
struct Examples {
  /// uint8 [count, pixels].
  Tensor images;
  /// int64 [count].
  Tensor labels;
  std::string images_path;
  std::string labels_path;
  /// Of the pixels and the labels.
  uint32_t checksum;

  int64_t count() const { return images.shape()[0]; }
  int64_t pixels() const { return images.shape()[1]; }

  /// Throws FormatError unless a model with these sizes can take the examples.
  void check_fits(int64_t model_pixels, int64_t model_classes) const;
  /// Ten, or more if the labels use each further one.
  int64_t count_classes() const;
};

/// `part` is "train" or "t10k". Every error names the file.
Examples load_examples(const std::string& folder, const std::string& part, Device device);

}  // namespace tenfuse::cli
