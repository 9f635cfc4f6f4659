#include "cpu/strip_program.hpp"

#include <algorithm>

#include "cpu/kernels/strip.hpp"
#include "expr/program_data.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cpu {

/// Its streams are the inputs, the outputs, the scalars, the constants and the spills, in turn.
struct StripProgram {
  /// Null if the program is of another kind.
  StripKernel kernel = nullptr;
  std::vector<StripStep> steps;
  std::vector<float> constants;
  int streams = 0;
  /// For each division and root, a bit for each input that it depends on.
  std::vector<uint32_t> slow_steps;
};

namespace {

using Op = StripStep::Op;
using Kind = Instruction::Kind;

constexpr int kMostStreams = 64;
constexpr int kMostStripSums = 4;
/// The terms of a float32 partial sum, in either direction.
constexpr int64_t kSummedRows = kSummedColumns / kStrip;

std::optional<Op> strip_op(const Instruction& step) {
  if (step.kind == Kind::Unary) {
    if (step.unary == UnaryOp::Negative) return Op::Negative;
    if (step.unary == UnaryOp::Abs) return Op::Abs;
    if (step.unary == UnaryOp::Relu) return Op::Relu;
    if (step.unary == UnaryOp::Sqrt) return Op::Sqrt;
  } else if (step.kind == Kind::Binary) {
    if (step.binary == BinaryOp::Add) return Op::Add;
    if (step.binary == BinaryOp::Multiply) return Op::Multiply;
    if (step.binary == BinaryOp::Subtract) return Op::Subtract;
    if (step.binary == BinaryOp::Divide) return Op::Divide;
    if (step.binary == BinaryOp::Maximum) return Op::Maximum;
    if (step.binary == BinaryOp::Minimum) return Op::Minimum;
  }
  return std::nullopt;
}

/// The op that takes the accumulator as its second argument.
Op mirrored(Op op) {
  if (op == Op::Subtract) return Op::SubtractFrom;
  if (op == Op::Divide) return Op::DivideInto;
  if (op == Op::Maximum) return Op::MaximumWith;
  return op == Op::Minimum ? Op::MinimumWith : op;
}

bool is_leaf(const Instruction& step) { return step.arguments[0] < 0; }

bool is_arithmetic(const Program& program) {
  const auto is_plain_input = [](const ProgramArgument& input) {
    return input.source == InputSource::Memory && input.dtype == DType::Float32;
  };
  const auto is_plain_step = [](const Instruction& step) {
    return step.type == DType::Float32 && (is_leaf(step) || strip_op(step));
  };
  const auto is_plain_output = [](const ProgramOutput& output) {
    return output.dtype == DType::Float32 && (!output.is_reduced() || output.op == ReduceOp::Sum);
  };
  return std::ranges::all_of(program.inputs(), is_plain_input) &&
         std::ranges::all_of(program.instructions(), is_plain_step) &&
         std::ranges::all_of(program.outputs(), is_plain_output) &&
         std::ranges::count_if(program.outputs(), &ProgramOutput::is_reduced) <= kMostStripSums;
}

/// Takes the instructions in order. A value is spilled when the accumulator moves on from it, if
/// anything still needs it.
class StripCompiler {
 public:
  explicit StripCompiler(const Program& source)
      : source_(source), all_(source.instructions()), values_(all_.size()) {
    const auto first_scalar = static_cast<int>(source.inputs().size() + source.outputs().size());
    program_.streams = first_scalar + static_cast<int>(source.scalars().size());
    for (int index = 0; index < std::ssize(all_); ++index) {
      const Instruction& step = all_[index];
      Value& value = values_[index];
      if (step.kind == Kind::Input) value = {.stream = step.slot, .inputs = 1u << step.slot};
      if (step.kind == Kind::Scalar) value.stream = first_scalar + step.slot;
      if (step.kind == Kind::Constant) {
        value.stream = program_.streams++;
        step.constant.store(&program_.constants.emplace_back(), DType::Float32);
      }
      for (const int argument : step.arguments) {
        if (argument < 0) continue;
        ++values_[argument].uses;
        value.inputs |= values_[argument].inputs;
      }
    }
    for (const ProgramOutput& output : source.outputs()) ++values_[output.instruction].uses;
  }

  [[gnu::cold]] StripProgram compile() {
    for (int index = 0; index < std::ssize(all_); ++index) {
      if (!is_leaf(all_[index])) index = compute(index);
      write_outputs(index, true);
    }
    // Last, because an output may be an input's memory. So a bare input is copied before any is.
    const std::span<const ProgramOutput> outputs = source_.outputs();
    for (const ProgramOutput& output : outputs) {
      if (output.is_reduced() || all_[output.instruction].kind != Kind::Input) continue;
      load(output.instruction);
      values_[held_].stream = -1;
    }
    write_outputs(held_, false);
    for (const ProgramOutput& output : outputs) {
      if (!output.is_reduced()) write_outputs(output.instruction, false);
    }
    emit(Op::End);
    if (program_.streams <= kMostStreams) program_.kernel = strip_kernel(program_.steps);
    return std::move(program_);
  }

 private:
  struct Value {
    int stream = -1;
    int uses = 0;
    uint32_t inputs = 0;
  };

  void emit(Op op, int x = 0, int y = 0) {
    program_.steps.push_back({op, static_cast<uint8_t>(x), static_cast<uint8_t>(y)});
  }

  /// Before the accumulator is overwritten.
  void spill() {
    if (held_ < 0 || values_[held_].uses == 0 || values_[held_].stream >= 0) return;
    values_[held_].stream = program_.streams++;
    emit(Op::Store, values_[held_].stream);
  }

  void load(int index) {
    if (held_ == index) return;
    spill();
    emit(Op::Load, values_[index].stream);
    held_ = index;
  }

  /// The addition that comes next, if it takes only this product and the accumulator.
  std::optional<int> sum_after(int product) const {
    const auto [a, b, none] = all_[product].arguments;
    const int next = product + 1;
    if (strip_op(all_[product]) != Op::Multiply || values_[product].uses > 1 || held_ < 0 ||
        values_[a].stream < 0 || values_[b].stream < 0 || next == std::ssize(all_) ||
        strip_op(all_[next]) != Op::Add) {
      return std::nullopt;
    }
    const auto [left, right, unused] = all_[next].arguments;
    return std::minmax(left, right) == std::minmax(held_, product) ? std::optional(next)
                                                                   : std::nullopt;
  }

  /// Returns the last instruction that it has computed.
  int compute(int index) {
    const auto [a, b, none] = all_[index].arguments;
    const Op op = strip_op(all_[index]).value_or(Op::End);
    if (op == Op::Divide || op == Op::Sqrt) program_.slow_steps.push_back(values_[index].inputs);
    if (const std::optional<int> sum = sum_after(index)) {
      for (const int used : {a, b, held_}) --values_[used].uses;
      spill();
      emit(Op::AddProduct, values_[a].stream, values_[b].stream);
      return held_ = *sum;
    }
    if (a != held_ && b != held_ && a != b &&
        (op == Op::Add || op == Op::Subtract || op == Op::Multiply)) {
      spill();
      emit(op == Op::Add        ? Op::Sum
           : op == Op::Subtract ? Op::Difference
                                : Op::Product,
           values_[a].stream, values_[b].stream);
      for (const int used : {a, b}) --values_[used].uses;
      return held_ = index;
    }
    const bool is_mirrored = b >= 0 && held_ == b && a != b;
    const int other = is_mirrored ? a : b;
    load(is_mirrored ? b : a);
    --values_[held_].uses;
    if (op == Op::Multiply && a == b) {
      --values_[a].uses;
      spill();
      emit(Op::Square);
    } else {
      spill();
      emit(is_mirrored ? mirrored(op) : op, other < 0 ? 0 : values_[other].stream);
      if (other >= 0) --values_[other].uses;
    }
    return held_ = index;
  }

  /// Those of one value that are sums, or those that are not.
  void write_outputs(int index, bool sums) {
    for (size_t slot = 0; slot < source_.outputs().size(); ++slot) {
      const ProgramOutput& output = source_.outputs()[slot];
      if (output.instruction != index || output.is_reduced() != sums || written_[slot]) continue;
      load(index);
      emit(sums ? Op::Accumulate : Op::Store, static_cast<int>(source_.inputs().size() + slot));
      --values_[index].uses;
      written_[slot] = true;
    }
  }

  const Program& source_;
  std::span<const Instruction> all_;
  std::vector<Value> values_;
  std::array<bool, kMaxOutputs> written_{};
  /// The instruction whose value is in the accumulator.
  int held_ = -1;
  StripProgram program_;
};

[[gnu::cold]] StripProgram compile_strips(const Program& program) {
  // A lone sum, product or difference has a loop of its own in the interpreter.
  const CompiledProgram& loops = compiled(program);
  const bool is_one_loop = std::ranges::count(loops.steps, Step::Kind::Kernel, &Step::kind) < 2;
  const bool divides = strip_op(program.instructions().back()) == Op::Divide;
  if (!is_arithmetic(program) || (is_one_loop && !loops.has_sums && !divides)) return {};
  return StripCompiler(program).compile();
}

}  // namespace

const StripProgram* strip_program_for(const MapDesc& desc, const BoundProgram& bound) {
  const Extent whole = bound.planes.extent(desc.shape);
  // Strips sum in another order than the interpreter, and only some layouts of a row get them.
  if (whole.columns < kStrip || (bound.program.has_sums && get_batch_invariant())) return nullptr;
  const StripProgram& program = remembered<compile_strips>(desc.program);
  if (program.kernel == nullptr) return nullptr;
  uint32_t by_row = 0, by_column = 0;
  for (size_t slot = 0; slot < desc.inputs.size(); ++slot) {
    const int64_t stride = desc.inputs[slot].strides[bound.planes.column_axis];
    if (stride != 0 && stride != 1) return nullptr;
    by_column |= static_cast<uint32_t>(stride) << slot;
    if (whole.rows == 1 || bound.program.has_sums ||
        bound.planes.row_stride(desc.inputs[slot]) != 0)
      by_row |= 1u << slot;
  }
  for (size_t slot = 0; slot < desc.outputs.size(); ++slot) {
    if (!bound.kinds[slot].is_reduced() &&
        desc.outputs[slot].strides[bound.planes.column_axis] != 1)
      return nullptr;
  }
  // The interpreter computes a value only along the axes on which it varies.
  const auto varies = [&](uint32_t inputs) {
    return (inputs & by_row) != 0 && (inputs & by_column) != 0;
  };
  return std::ranges::all_of(program.slow_steps, varies) ? &program : nullptr;
}

void run_strips(const StripProgram& program, const BoundProgram& bound, int64_t plane,
                const Region& region) {
  alignas(kCacheLine) float strips[kMostStreams][kStrip];
  alignas(kCacheLine) float partial_sums[kMostStripSums][kSummedColumns];
  std::array<StripStream, kMostStreams> streams;
  for (int i = 0; i < program.streams; ++i)
    streams[i] = {reinterpret_cast<std::byte*>(strips[i]), 0, 0};

  const size_t inputs = bound.inputs.size(), tensors = inputs + bound.outputs.size();
  size_t next = tensors;
  for (const Scalar& scalar : bound.scalars) {
    float value = 0;
    scalar.store(&value, DType::Float32);
    std::fill_n(strips[next++], kStrip, value);
  }
  for (const float constant : program.constants) std::fill_n(strips[next++], kStrip, constant);

  // Sums along long rows keep to the order of memory.
  const int64_t rows =
      region.extent.columns > kSummedColumns && !bound.sums_rows() ? 1 : kSummedRows;
  const Extent limit = bound.sums != nullptr ? Extent{rows, kSummedColumns} : region.extent;
  std::array<StripFill, kMaxInputs> fills;
  for_each_piece(region, limit, [&](const Region& block) {
    const auto partial_extent = [&](ReduceAxis axis) {
      return axis == ReduceAxis::Rows ? Extent{1, block.extent.columns}
                                      : Extent{block.extent.rows, kStrip};
    };
    size_t filled = 0, sums = 0;
    for (size_t i = 0; i < tensors; ++i) {
      const ReduceAxis axis = i < inputs ? ReduceAxis::None : bound.kinds[i - inputs].axis;
      if (axis != ReduceAxis::None) {
        const Extent partial = partial_extent(axis);
        std::fill_n(partial_sums[sums], partial.rows * partial.columns, 0);
        auto* const data = reinterpret_cast<std::byte*>(partial_sums[sums++]);
        streams[i] = axis == ReduceAxis::Rows ? StripStream{data, 0, -1}
                                              : StripStream{data, sizeof(strips[0]), 0};
        continue;
      }
      const View& view = i < inputs ? bound.inputs[i] : bound.outputs[i - inputs];
      const Matrix tensor = bound.planes.matrix(view, plane).at(block);
      if (tensor.column_step != 0) {
        streams[i] = {tensor.data, tensor.row_step, -1};
      } else if (tensor.row_step != 0) {
        fills[filled++] = {tensor, strips[i]};
      } else {
        std::fill_n(strips[i], kStrip, *tensor.row<float>(0));
      }
    }
    program.kernel(program.steps.data(), streams.data(), {fills.data(), filled}, block.extent);
    for (int slot = 0; slot < std::ssize(bound.kinds); ++slot) {
      const ReduceAxis axis = bound.kinds[slot].axis;
      if (axis == ReduceAxis::None) continue;
      bound.sums->add(slot, Matrix::dense(streams[inputs + slot].data, DType::Float32, kStrip),
                      {block.row, block.column, partial_extent(axis)});
    }
  });
}

}  // namespace tenfuse::cpu
