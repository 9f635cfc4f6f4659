#pragma once

#include <string>

#include "cuda/lines.hpp"

namespace tenfuse::cuda {

/// The reducers of kernels/reducers.cuh.
enum class Reducer : uint8_t { Sum, Max, Min, Argmax, Exponentials };

struct Reduction {
  Reducer reducer = Reducer::Sum;
  DType input = DType::Float32;
  /// Whether the input holds the pairs that Argmax or Exponentials make of `input`.
  bool reads_pairs = false;
  DType output = DType::Float32;
};

struct ReduceKernel {
  Reduction reduction{};
  /// Elements in a load.
  int width = 1;
  /// Whether they belong to neighbouring lines.
  bool across = false;

  std::string source() const;
};

/// Reduces each line of `input` into the dense `output`. Long lines take more than one pass.
void reduce_lines(Context& context, const Reduction& reduction, const LineShape& shape,
                  const arguments::Lines& input, void* output);

void launch_reduce(Context& context, const ReduceDesc& desc);
void launch_argmax(Context& context, const ArgmaxDesc& desc);

}  // namespace tenfuse::cuda
