#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cpu/kernels/kernels.hpp"
#include "cpu/kernels/layer.hpp"
#include "tenfuse/program.hpp"

namespace tenfuse::cpu {

/// One loop over a block. Unlike an Instruction's, its value may be of any dtype: widening an input
/// and narrowing an output are steps of their own.
struct Step {
  enum class Kind : uint8_t { Input, Position, Accumulator, Scalar, Constant, Kernel };

  Kind kind = Kind::Kernel;
  DType dtype = DType::Float32;
  int slot = 0;
  Scalar constant{};
  ElementwiseKernel kernel = nullptr;
  /// Earlier steps; -1 where there is none.
  std::array<int, 3> arguments = {-1, -1, -1};
  /// The buffer that holds its value. It is never that of an argument.
  int buffer = 0;
  /// An input that is stored as it is, after another output may have overwritten it.
  bool needs_copy = false;
};

/// A whole program that `layer_kernel` computes.
struct LayerProgram {
  /// Null if the program is of another kind.
  LayerKernel kernel = nullptr;
  /// Slots of inputs; -1 where there is none.
  int bias = -1;
  int skip = -1;
  int residual = -1;
};

/// What the interpreter needs to know of a Program, worked out once.
struct CompiledProgram {
  std::vector<Step> steps;
  /// The step of each output: of the output's dtype, or of its compute type if it is summed.
  std::vector<int> results;
  /// The output into which the last step may write, with no copy.
  std::optional<int> direct_output;
  /// The last buffer belongs to no step.
  int buffers = 0;
  int64_t buffer_bytes = 0;
  /// The elements in a block, such that all buffers fit the first-level cache.
  int64_t capacity = 0;
  /// A rough cost for each element.
  double cycles = 0;
  bool has_sums = false;
  LayerProgram layer;

  bool stores_bare_accumulator() const {
    return steps.size() == 1 && results.size() == 1 && !has_sums &&
           steps[0].kind == Step::Kind::Accumulator;
  }
};

/// Lives as long as `program`. Throws NotImplemented for any reduction but a sum.
const CompiledProgram& compiled(const Program& program);

}  // namespace tenfuse::cpu
