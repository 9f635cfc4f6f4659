#pragma once

#include <algorithm>
#include <span>

#include "cpu/compiled_program.hpp"
#include "cpu/planes.hpp"
#include "cpu/sums.hpp"

namespace tenfuse::cpu {

/// A program with the operands of one call.
struct BoundProgram {
  const CompiledProgram& program;
  std::span<const ProgramOutput> kinds;
  std::span<const View> inputs;
  std::span<const Scalar> scalars;
  std::span<const View> outputs;
  Planes planes;
  /// Null if no output is summed.
  const Sums* sums = nullptr;

  /// `desc` is a MapDesc or a GemmDesc.
  template <class Desc>
  BoundProgram(const Desc& desc, Planes axes)
      : program(compiled(desc.program)),
        kinds(desc.program.outputs()),
        inputs(desc.inputs),
        scalars(desc.scalars),
        outputs(desc.outputs),
        planes(axes) {}

  bool sums_rows() const {
    return std::ranges::count(kinds, ReduceAxis::Rows, &ProgramOutput::axis) > 0;
  }
};

/// Runs a program over one plane, a block at a time, with one vector loop for each step.
///
/// A value is computed only along the axes on which it varies: a bias stays one row, and a number
/// one chunk, which is made only once. Dense inputs are read where they lie. The usual epilogue of
/// a layer is a single loop instead.
///
/// It works in memory that belongs to its thread, so a thread has one at a time.
class Interpreter {
 public:
  Interpreter(const BoundProgram& bound, int64_t plane);
  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;

  /// `accumulator` starts at the region's corner.
  void run(const Region& region, const Matrix& accumulator = {});
  /// For a program that is bound to no outputs: they go to `results`, which start there too.
  void run_into(std::span<const Matrix> results, const Region& region, const Matrix& accumulator);
  /// Starts to fetch the memory that `run` will read and write.
  void prefetch(const Region& region) const {
    for (int i = 0; i < stream_count_; ++i) prefetch_block(streams_[i]->at(region), region.extent);
  }

 private:
  struct Value {
    /// Its elements in the current block.
    Matrix block;
    /// An input's plane.
    Matrix source;
    bool varies_by_row;
    bool varies_by_column;
  };

  void note_layout(const Matrix& operand);
  void bind(int index, std::byte* chunk);
  void bind_layer();
  void run_layer(const Region& region, const Matrix& accumulator) const;
  void run_block(const Region& block, const Matrix& accumulator);
  void evaluate(int index, const Region& block, const Matrix& target);
  void write_positions(const View& view, const Region& region, const Matrix& target) const;
  Matrix output_at(int output, const Region& block) const;
  void store(int output, const Region& block);
  Matrix buffer(int index, DType dtype, int64_t columns) const;

  const BoundProgram& bound_;
  const CompiledProgram& program_;
  int64_t plane_;
  Value* values_;
  Matrix* outputs_;
  /// The place in the plane at which `outputs_` start.
  Region origin_;
  std::byte* buffers_;
  /// Whether some operand is dense down its columns, so that blocks should be tall.
  bool has_transposed_ = false;
  /// The operands that have dense rows, and a different one for each row.
  std::array<const Matrix*, kMaxInputs + kMaxOutputs> streams_;
  int stream_count_ = 0;
  /// The planes of a layer's operands, if its kernel can take their layouts.
  std::optional<LayerOperands> layer_;
};

}  // namespace tenfuse::cpu
