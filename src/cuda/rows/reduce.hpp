#pragma once

#include <string>

#include "cuda/rows/lines.hpp"

namespace tenfuse::cuda {

/// The reducers of kernels/common/reducers.cuh.
enum class Reducer : uint8_t { Sum, Max, Min, Prod, LogSumExp, Argmax, Exponentials, Moments };

Reducer reducer_for(ReduceOp op);

struct Reduction {
  Reducer reducer = Reducer::Sum;
  DType input = DType::Float32;
  /// Whether the input holds the structs that the last four make of `input`.
  bool reads_structs = false;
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

int64_t element_bytes(const Reduction& reduction);

/// Reduces each line of `input` into the dense `output`. Long lines take more than one pass.
void reduce_lines(Context& context, const Reduction& reduction, const LineShape& shape,
                  const arguments::Lines& input, void* output);

void launch_reduce(Context& context, const ReduceDesc& desc);
void launch_argmax(Context& context, const ArgmaxDesc& desc);

}  // namespace tenfuse::cuda
