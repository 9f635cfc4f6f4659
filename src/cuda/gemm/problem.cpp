#include "cuda/gemm/problem.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/arithmetic.hpp"
#include "cuda/runtime/codegen.hpp"
#include "expr/op_table.hpp"
#include "expr/program_data.hpp"

namespace tenfuse::cuda {
namespace {

// A view's two matrix axes, counted from its end.
constexpr int64_t kRows = -2;
constexpr int64_t kColumns = -1;

bool is_contiguous_along(const View& view, int64_t axis) {
  return view.strides[axis] == 1 || view.shape[axis] == 1;
}

// The power of two, up to 16 bytes, that divides the address of each line along `axis`.
int start_alignment(const View& view, int64_t axis) {
  uint64_t bits = 16 | reinterpret_cast<uintptr_t>(view.data());
  for (int64_t other = -view.shape.size(); other < 0; ++other) {
    if (other != axis && view.shape[other] > 1) bits |= view.strides[other] * itemsize(view.dtype);
  }
  return 1 << std::countr_zero(bits);
}

// The same for its length too.
int line_alignment(const View& view, int64_t axis) {
  const uint64_t bits = start_alignment(view, axis) | view.shape[axis] * itemsize(view.dtype);
  return 1 << std::countr_zero(bits);
}

// A tensor map takes strides from 16 bytes to 2^40. A broadcast batch axis needs none.
bool has_mappable_strides(const View& view) {
  for (int64_t axis = -view.shape.size(); axis < 0; ++axis) {
    const int64_t bytes = view.strides[axis] * itemsize(view.dtype);
    const int64_t least = axis < kRows ? 0 : 1;
    if (view.shape[axis] > 1 && (bytes < least || bytes >= int64_t{1} << 40)) return false;
  }
  return true;
}

bool is_k_major(const View& view, int64_t k_axis, int64_t other_axis) {
  if (view.shape[other_axis] == 1 || view.shape[k_axis] == 1) return view.shape[other_axis] == 1;
  if (view.strides[k_axis] == 0 || view.strides[other_axis] == 0) return view.strides[k_axis] != 0;
  return std::abs(view.strides[k_axis]) <= std::abs(view.strides[other_axis]);
}

OperandLayout layout_of(const View& view, int64_t k_axis, int64_t other_axis) {
  const bool k_major = is_k_major(view, k_axis, other_axis);
  const int64_t axis = k_major ? k_axis : other_axis;
  const bool empty = view.shape[k_axis] == 0;
  const bool contiguous = !empty && is_contiguous_along(view, axis);
  const int alignment = contiguous ? line_alignment(view, axis) : 1;
  return {
      .k_major = k_major,
      .contiguous = contiguous,
      .copy_bytes = static_cast<uint8_t>(alignment < 4 ? itemsize(view.dtype) : alignment),
      .mappable = contiguous && start_alignment(view, axis) == 16 && has_mappable_strides(view)};
}

uint8_t pitch_alignment_of(const View& view, int64_t k_axis, int64_t other_axis) {
  const int64_t across = is_k_major(view, k_axis, other_axis) ? other_axis : k_axis;
  return pitch_alignment(view.shape[across] > 1 ? view.strides[across] * itemsize(view.dtype) : 0);
}

Access matrix_access(const View& view) {
  const bool dense = view.strides[kColumns] == 1 && view.shape[kColumns] % 4 == 0 &&
                     line_alignment(view, kColumns) == 16 && has_mappable_strides(view);
  return dense ? Access::Dense : Access::Strided;
}

Access input_access(const View& view, const ProgramArgument& argument) {
  if (argument.source == InputSource::Accumulator) return Access::Accumulator;
  if (view.strides[kRows] == 0 || view.shape[kRows] == 1) return Access::Row;
  if (view.strides[kColumns] == 0 || view.shape[kColumns] == 1) return Access::Column;
  return argument.source == InputSource::Position ? Access::Strided : matrix_access(view);
}

Access output_access(const View& view, const ProgramOutput& output) {
  if (!output.is_reduced()) return matrix_access(view);
  return output.axis == ReduceAxis::Rows ? Access::OverRows : Access::OverColumns;
}

// Beyond those of a sum.
int instructions_to_reduce(const ProgramOutput& output) {
  if (output.op != ReduceOp::LogSumExp) return 0;
  const int width = itemsize(output.dtype) == 8 ? 5 : 1;
  return width * (output.axis == ReduceAxis::Rows ? row_of(BinaryOp::LogAddExp).cost.full
                                                  : row_of(UnaryOp::Exp).cost.full);
}

int instructions_of(const Instruction& instruction, bool narrow_outputs) {
  using Kind = Instruction::Kind;
  const int width = itemsize(instruction.type) == 8 ? 5 : 1;
  const auto scaled = [&](Cost cost) { return (narrow_outputs ? cost.half : cost.full) * width; };
  switch (instruction.kind) {
    case Kind::Scalar:
    case Kind::Constant:
      return 0;
    case Kind::Unary:
      return scaled(row_of(instruction.unary).cost);
    case Kind::Binary:
      return scaled(row_of(instruction.binary).cost);
    case Kind::Random:
      return 100;
    case Kind::Cast:
      return 2 * width;
    case Kind::Input:
    case Kind::Select:
      break;
  }
  return width;
}

EpilogueShape epilogue_of(const GemmDesc& desc) {
  EpilogueShape shape{.input_count = static_cast<uint8_t>(desc.inputs.size()),
                      .output_count = static_cast<uint8_t>(desc.outputs.size())};
  auto slot = shape.storage.begin();
  auto view = desc.inputs.begin();
  for (const ProgramArgument& input : desc.program.inputs()) {
    *slot++ = {input_access(*view++, input), input.dtype};
  }
  view = desc.outputs.begin();
  for (const ProgramOutput& output : desc.program.outputs()) {
    *slot++ = {output_access(*view++, output), output.dtype};
    shape.instructions += instructions_to_reduce(output);
  }
  const bool narrow_outputs = has_only_narrow_outputs(desc.program);
  for (const Instruction& instruction : desc.program.instructions()) {
    if (!reads_accumulator(desc.program, instruction))
      shape.instructions += instructions_of(instruction, narrow_outputs);
  }
  return shape;
}

// For an operand of `rows` by K.
int64_t pitch_of_copy(const GemmProblem& problem, const OperandLayout& layout, int64_t rows) {
  return copied_pitch((layout.k_major ? problem.k : rows) * itemsize(problem.dtype));
}

}  // namespace

uint8_t pitch_alignment(int64_t pitch_bytes) {
  return 1 << std::countr_zero(static_cast<uint64_t>(pitch_bytes | kCacheLineBytes));
}

int EpilogueShape::count(Access access) const {
  return static_cast<int>(std::ranges::count(slots(), access, &Slot::access));
}

GemmProblem describe(const GemmDesc& desc) {
  const Shape batch = desc.batch_shape();
  return {.m = desc.m(),
          .n = desc.n(),
          .k = desc.k(),
          .batch = batch.numel(),
          .batch_axes = static_cast<int>(batch.size()),
          .dtype = desc.a.dtype,
          .a = layout_of(desc.a, kColumns, kRows),
          .b = layout_of(desc.b, kRows, kColumns),
          .a_pitch_alignment = pitch_alignment_of(desc.a, kColumns, kRows),
          .b_pitch_alignment = pitch_alignment_of(desc.b, kRows, kColumns),
          .epilogue = epilogue_of(desc),
          .has_live_m = desc.live_m.storage != nullptr,
          .has_live_k = desc.live_k.storage != nullptr};
}

GemmProblem describe(const GroupedGemmDesc& desc) {
  GemmProblem problem = describe(desc.gemm);
  problem.grouped = desc.axis;
  const bool cuts_k = desc.axis == GroupedAxis::K;
  int64_t& size = cuts_k ? problem.k : problem.m;
  // A group that starts within a line is aligned to nothing. One line alone has no stride to go by.
  const auto cut = [&](OperandLayout& layout) {
    if (layout.k_major != cuts_k && size > 1) return;
    layout.copy_bytes = static_cast<uint8_t>(itemsize(problem.dtype));
    layout.mappable = false;
  };
  cut(problem.a);
  if (cuts_k) cut(problem.b);
  size = ceil_div(size, desc.groups());
  return problem;
}

GemmProblem describe(const ImplicitGemmDesc& desc, const Windows& windows) {
  GemmProblem problem = describe(desc.gemm);
  const bool is_b = desc.patches_are_b;
  const int64_t bytes = itemsize(problem.dtype), run = windows.channels.value * bytes;
  const int64_t alignment = std::min(pixel_alignment(windows), run & -run);
  (is_b ? problem.b : problem.a) = {
      .k_major = !is_b,
      .copy_bytes = static_cast<uint8_t>(alignment < 4 ? bytes : alignment),
      .mappable = has_im2col_map(windows)};
  (is_b ? problem.b_pitch_alignment : problem.a_pitch_alignment) =
      pitch_alignment(windows.columns.step);
  problem.patches = is_b ? Patches::B : Patches::A;
  problem.overlap = ceil_div(windows.rows.taps.value, windows.rows.stride) *
                    ceil_div(windows.columns.taps.value, windows.columns.stride);
  return problem;
}

int64_t copied_pitch(int64_t line_bytes) {
  // Whole cache lines, unless they would add more than half.
  const auto half = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(line_bytes / 2)));
  return round_up(line_bytes, std::clamp<int64_t>(half, 16, kCacheLineBytes));
}

GemmProblem with_copied(const GemmProblem& problem, CopiedOperands copied) {
  GemmProblem after = problem;
  if (copied.a) {
    after.a = {.k_major = problem.a.k_major};
    after.a_pitch_alignment = pitch_alignment(pitch_of_copy(problem, problem.a, problem.m));
  }
  if (copied.b) {
    after.b = {.k_major = problem.b.k_major};
    after.b_pitch_alignment = pitch_alignment(pitch_of_copy(problem, problem.b, problem.n));
  }
  return after;
}

double copied_bytes(const GemmProblem& problem, CopiedOperands copied) {
  const auto bytes = [&](const OperandLayout& layout, int64_t rows) {
    return static_cast<double>(problem.batch) *
           static_cast<double>(layout.k_major ? rows : problem.k) *
           static_cast<double>(pitch_of_copy(problem, layout, rows));
  };
  return (copied.a ? bytes(problem.a, problem.m) : 0) +
         (copied.b ? bytes(problem.b, problem.n) : 0);
}

GemmProblem split_k(const GemmProblem& problem, int64_t splits) {
  GemmProblem split = problem;
  split.batch *= splits;
  ++split.batch_axes;
  const Slot output{problem.n % 4 == 0 ? Access::Dense : Access::Strided,
                    compute_type(problem.dtype)};
  split.epilogue = {.input_count = 1,
                    .output_count = 1,
                    .storage = {Slot{Access::Accumulator, output.dtype}, output}};
  return split;
}

GemmProblem reduction_of_splits(const GemmProblem& problem) {
  GemmProblem reduction = problem;
  reduction.dtype = compute_type(problem.dtype);
  reduction.a = {.copy_bytes =
                     static_cast<uint8_t>(problem.n % 4 == 0 ? 16 : itemsize(reduction.dtype))};
  reduction.b = {};
  reduction.patches = Patches::None;
  reduction.format.reset();
  return reduction;
}

}  // namespace tenfuse::cuda
