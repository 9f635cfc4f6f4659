#pragma once

// From the text of an option to its value. Each throws a typed error for what it cannot take.

#include <string>

#include "tenfuse/tenfuse.hpp"

namespace tenfuse::cli {

/// A started device; "auto" is the best one.
Device open_device(const std::string& text);

/// float32, float64, float16 or bfloat16.
DType parse_training_dtype(const std::string& text);

struct GemmShape {
  int64_t m;
  int64_t n;
  int64_t k;

  std::string text() const;
  double flops() const {
    return 2.0 * static_cast<double>(m) * static_cast<double>(n) * static_cast<double>(k);
  }
};

/// "MxNxK".
GemmShape parse_shape(const std::string& text);

}  // namespace tenfuse::cli
