#include "arguments.hpp"

#include <sstream>

namespace tenfuse::cli {

Device open_device(const std::string& text) {
  const Device device = text == "auto" ? best_device() : Device(text);
  backend_for(device);
  return device;
}

DType parse_training_dtype(const std::string& text) {
  for (const DType dtype : {DType::Float32, DType::Float64, DType::Float16, DType::BFloat16}) {
    if (name(dtype) == text) return dtype;
  }
  throw InvalidArgument("dtype: \"" + text +
                        "\" is not one of float32, float64, float16, bfloat16");
}

std::string GemmShape::text() const {
  return std::to_string(m) + 'x' + std::to_string(n) + 'x' + std::to_string(k);
}

GemmShape parse_shape(const std::string& text) {
  GemmShape shape{};
  char first = 0;
  char second = 0;
  std::istringstream stream(text);
  stream >> shape.m >> first >> shape.n >> second >> shape.k;
  if (!stream || !stream.eof() || first != 'x' || second != 'x' || shape.m < 1 || shape.n < 1 ||
      shape.k < 1) {
    throw InvalidArgument("shape: \"" + text +
                          "\" is not MxNxK with positive sizes, such as 1024x3072x768");
  }
  return shape;
}

}  // namespace tenfuse::cli
