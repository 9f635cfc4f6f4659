#include "webgpu/gemm.hpp"

#include <algorithm>

#include "backend/groups.hpp"
#include "core/arithmetic.hpp"
#include "expr/program_data.hpp"
#include "webgpu/blocks.hpp"
#include "webgpu/codegen.hpp"
#include "webgpu/map.hpp"
#include "webgpu/program_operands.hpp"
#include "webgpu/rows.hpp"

namespace tenfuse::webgpu {
namespace {

// A GPU does about this many multiply-adds in the time that it moves an element.
constexpr int64_t kMultiplyAddsPerElement = 32;

// Boxes are parts of [batch..., m, n, k].
constexpr int64_t kRows = -3;
constexpr int64_t kColumns = -2;
constexpr int64_t kSteps = -1;

bool is_accumulator(const View& input) { return input.storage == nullptr; }

Box without_axis(Box box, int64_t axis) {
  box.origin.erase(box.origin.size() + axis);
  box.shape.erase(box.shape.size() + axis);
  return box;
}

Box box_of_b(const Box& box) {
  Box part = without_axis(box, kRows);
  std::swap(part.origin[-2], part.origin[-1]);
  std::swap(part.shape[-2], part.shape[-1]);
  return part;
}

/// The kernels have an axis for the chunks of k, just before the rows.
void insert_chunk_axis(View& view, int64_t chunks = 1, int64_t stride = 0) {
  view.shape.insert(view.shape.size() - 2, chunks);
  view.strides.insert(view.strides.size() - 2, stride);
}

/// Each view's entry `index` along its first axis.
std::vector<View> entries(std::span<const View> views, int64_t index) {
  std::vector<View> result(views.begin(), views.end());
  for (View& view : result) {
    view.byte_offset += index * view.strides[0] * itemsize(view.dtype);
    view.shape.erase(0);
    view.strides.erase(0);
  }
  return result;
}

/// Each view's `count` rows from `first`.
std::vector<View> strip_of(std::span<const View> views, int64_t first, int64_t count) {
  std::vector<View> result(views.begin(), views.end());
  for (View& view : result) view = slice(view, {{first, 0}, {count, view.shape[1]}});
  return result;
}

/// The terms of a reduction along the columns pass through scratch memory, so they come in strips.
int64_t strip_rows(const GemmDesc& desc) {
  constexpr int64_t kTerms = 1 << 23;
  constexpr int64_t kLeastRows = 128;
  if (!has_reduction(desc.program, ReduceAxis::Columns) ||
      has_reduction(desc.program, ReduceAxis::Rows))
    return desc.m();
  return round_up(ceil_div(kTerms, desc.n()), kLeastRows);
}

/// How the tiled kernel copies one of its operands.
struct Side {
  bool along_k;
  bool packed;
};

Side plan_side(const View& view, int64_t outer_axis, int64_t k_axis, int64_t chunk) {
  const bool along_k = std::abs(view.strides[k_axis]) < std::abs(view.strides[outer_axis]);
  return {along_k,
          along_k ? chunk % 4 == 0 && is_packed(view, k_axis) : is_packed(view, outer_axis)};
}

/// The last two operands are `a` and `b`.
void use_tile(Launch& launch, const Tile& tile, const GemmKernel& kernel, bool may_pack,
              bool groups_k) {
  Operand& a = launch.operands.end()[-2];
  Operand& b = launch.operands.end()[-1];
  const int64_t granule = groups_k ? 1 : kernel.chunk;
  const Side a_side = plan_side(a.view, -2, -1, granule);
  const Side b_side = plan_side(b.view, -1, -2, granule);
  a.packed = may_pack && a_side.packed;
  b.packed = (may_pack || b.role == Role::Blocks) && b_side.packed;
  const int64_t blocks = (tile.m + tile.n) / 4 * (tile.k / 4);
  launch.files = {"gemm_tiled.wgsl", "gemm_groups.wgsl"};
  launch.settings.insert(launch.settings.end(), {{"tile_m", tile.m},
                                                 {"tile_n", tile.n},
                                                 {"tile_k", tile.k},
                                                 {"k_quads", tile.k / 4},
                                                 {"quads_m", tile.quads_m},
                                                 {"quads_n", tile.quads_n},
                                                 {"stages", tile.stages},
                                                 {"threads", tile.threads()},
                                                 {"copy_turns", ceil_div(blocks, tile.threads())},
                                                 {"unrolled", kernel.unrolled},
                                                 {"a_transposes", a.packed && a_side.along_k},
                                                 {"b_transposes", b.packed && b_side.along_k}});
  launch.arguments.insert(launch.arguments.end(), {{"m", launch.grid[-2]},
                                                   {"n", launch.grid[-1]},
                                                   {"a_along_k", a_side.along_k},
                                                   {"b_along_k", b_side.along_k}});
  launch.grid[-2] = ceil_div(launch.grid[-2], tile.m);
  launch.grid[-1] = ceil_div(launch.grid[-1], tile.n);
  launch.workgroups = launch.grid.numel();
}

/// A quantized `b` whose blocks lie along k is read a group at a time, if no chunk cuts one.
void use_direct(Launch& launch, const GemmKernel& kernel, bool groups_k) {
  Operand& a = launch.operands.end()[-2];
  const View& b = launch.operands.back().view;
  const bool by_groups = blocks_of(b) != nullptr && !groups_k && b.strides[-2] == 1 &&
                         (weights_skipped(b) | b.shape[-2] | kernel.chunk) % kLeastGroup == 0;
  a.packed = by_groups && is_packed(a.view, -1);
  launch.files = {"gemm_direct.wgsl", "gemm_groups.wgsl", "per_place.wgsl"};
  launch.settings.push_back({"group_quads", by_groups ? kLeastGroup / 4 : 0});
  launch.one_thread_per_place();
}

/// The launches of one GEMM.
class GemmLauncher {
 public:
  GemmLauncher(Runner& runner, const GemmDesc& desc, const GemmKernel& kernel,
               GroupedAxis grouped = GroupedAxis::None, const View& ends = {})
      : runner_(runner),
        desc_(desc),
        kernel_(kernel),
        grouped_(grouped),
        ends_(ends),
        accumulator_(compute_type(desc.a.dtype)),
        epilogue_{desc.program, desc.outputs[0].shape, desc.inputs, desc.scalars, desc.outputs},
        space_(epilogue_.shape) {
    space_.push_back(desc.k());
  }

  void run() {
    if (desc_.k() == 0) return map(runner_, epilogue_, accumulator_);
    if (can_fuse()) return run_fused();
    const Scratch bare = run_bare();
    std::vector<View> inputs(desc_.inputs.begin(), desc_.inputs.end());
    std::ranges::replace_if(inputs, is_accumulator, bare.view);
    map(runner_, {desc_.program, epilogue_.shape, inputs, desc_.scalars, desc_.outputs},
        accumulator_);
  }

  bool can_fuse() const {
    const Hardware& hardware = runner_.hardware();
    if (desc_.k() > kernel_.chunk) return false;
    const int64_t loaded =
        std::ssize(desc_.inputs) - std::ranges::count_if(desc_.inputs, is_accumulator);
    const int64_t operands = grouped_ == GroupedAxis::None ? 2 : 3;
    if (loaded + std::ssize(desc_.outputs) + operands > hardware.storage_bindings) {
      return false;
    }
    // `a` gives half its binding to k, so the rows get a quarter.
    const auto rows_fit = [&](const View& view) {
      return row_granule() == 1 || 2 * row_granule() <= longest_run(view, -2, hardware);
    };
    return rows_fit(desc_.a) && rows_fit({.dtype = DType::Int64, .strides = {desc_.n(), 1}}) &&
           std::ranges::all_of(desc_.inputs, rows_fit) &&
           std::ranges::all_of(desc_.outputs, rows_fit);
  }

 private:
  /// A tile's rows of partial sums are never cut apart.
  int64_t row_granule() const {
    return kernel_.tile && has_reduction(desc_.program, ReduceAxis::Rows) ? kernel_.tile->m : 1;
  }

  bool may_pack(const Box& box) const {
    return kernel_.tile && box.shape.numel() >= kFewElements * kMultiplyAddsPerElement;
  }

  Shape granules(int64_t rows) const {
    Shape granules = Shape::filled(space_.size(), 1);
    granules[kRows] = rows;
    granules[kSteps] = kernel_.chunk;
    return granules;
  }

  /// Completes a launch that has its epilogue.
  void add_multiplication(Launch& launch, const Box& box) const {
    launch.operands.push_back({"a", slice(desc_.a, without_axis(box, kColumns))});
    launch.operands.push_back({"b", slice(desc_.b, box_of_b(box)),
                               blocks_of(desc_.b) != nullptr ? Role::Blocks : Role::Read});
    for (Operand& operand : launch.operands) {
      if (operand.view.shape.size() < space_.size()) insert_chunk_axis(operand.view);
    }
    launch.accumulator = accumulator_;
    launch.arguments = {{"k", box.shape[kSteps]}, {"chunk", kernel_.chunk}};
    launch.work = box.shape.numel() / kMultiplyAddsPerElement;
    launch.grid = without_axis(box, kSteps).shape;
    launch.grid.insert(launch.grid.size() - 2, ceil_div(box.shape[kSteps], kernel_.chunk));
    if (kernel_.tile) {
      use_tile(launch, *kernel_.tile, kernel_, may_pack(box), grouped_ == GroupedAxis::K);
    } else {
      use_direct(launch, kernel_, grouped_ == GroupedAxis::K);
    }
    add_groups(launch, box);
  }

  void add_groups(Launch& launch, const Box& box) const {
    launch.settings.insert(launch.settings.end(), {{"grouped", grouped_ != GroupedAxis::None},
                                                   {"groups_m", grouped_ == GroupedAxis::M},
                                                   {"groups_k", grouped_ == GroupedAxis::K}});
    if (grouped_ == GroupedAxis::None) return;
    launch.operands.push_back({"ends", ends_});
    launch.arguments.push_back({"first_group", box.origin[0]});
    launch.arguments.push_back(
        {"grouped_origin", box.origin[grouped_ == GroupedAxis::M ? kRows : kSteps]});
    launch.work /= box.shape[0];
  }

  void run_fused() {
    const int64_t band_rows = kernel_.tile ? 4 * kernel_.tile->quads_m : 1;
    const ProgramOperands operands(runner_, epilogue_, band_rows,
                                   round_up(desc_.m(), row_granule()) / band_rows);
    runner_.run(space_, granules(row_granule()), [&](const Box& box) {
      Launch launch;
      operands.add_to(launch, without_axis(box, kSteps), may_pack(box));
      add_multiplication(launch, box);
      return launch;
    });
    operands.add_up_sums();
  }

  /// The GEMM alone, in the accumulator's type.
  Scratch run_bare() {
    const int64_t chunks = ceil_div(desc_.k(), kernel_.chunk);
    const int64_t results = epilogue_.shape.numel();
    Scratch splits = runner_.scratch(accumulator_, {1, chunks, results});
    View first_split = splits.view;
    first_split.shape = epilogue_.shape;
    first_split.strides = contiguous_strides(epilogue_.shape);

    runner_.run(space_, granules(1), [&](const Box& box) {
      const Box steps = box.in_chunks(kSteps, kernel_.chunk);
      View part = slice(first_split, without_axis(box, kSteps));
      part.byte_offset += steps.origin[kSteps] * results * itemsize(accumulator_);
      insert_chunk_axis(part, steps.shape[kSteps], results);
      const bool is_wide = may_pack(box) && is_packed(part, -1);
      Launch launch{.operands = {{output_name(0), part, Role::Write, is_wide}}};
      launch.set_width(is_wide ? 4 : 1);
      add_multiplication(launch, box);
      return launch;
    });
    if (chunks == 1) return {splits.storage, first_split};

    Scratch total = runner_.scratch(accumulator_, {1, 1, results});
    reduce(runner_, {.op = ReduceOp::Sum, .input = splits.view, .output = total.view});
    first_split.storage = total.storage.get();
    return {total.storage, first_split};
  }

  Runner& runner_;
  const GemmDesc& desc_;
  const GemmKernel& kernel_;
  GroupedAxis grouped_;
  View ends_;
  DType accumulator_;
  MapDesc epilogue_;
  Shape space_;
};

}  // namespace

GemmProblem problem_of(const GemmDesc& desc, const Hardware& hardware) {
  return {.batch = desc.batch_shape().numel(),
          .m = desc.m(),
          .n = desc.n(),
          .k = desc.k(),
          .dtype = desc.a.dtype,
          .a_is_column_major = desc.a.strides[-2] == 1 && desc.a.strides[-1] != 1,
          .longest_chunk =
              std::min(longest_run(desc.a, -1, hardware), longest_run(desc.b, -2, hardware))};
}

void gemm(Runner& runner, const GemmDesc& desc, const GemmKernel& kernel) {
  if (const int64_t strip = strip_rows(desc); strip < desc.m()) {
    for (int64_t first = 0; first < desc.m(); first += strip) {
      const int64_t count = std::min(strip, desc.m() - first);
      const std::vector<View> inputs = strip_of(desc.inputs, first, count);
      const std::vector<View> outputs = strip_of(desc.outputs, first, count);
      const View a = strip_of({&desc.a, 1}, first, count)[0];
      gemm(runner, {desc.program, a, desc.b, inputs, desc.scalars, outputs}, kernel);
    }
    return;
  }
  if (desc.a.shape.size() < kMaxRank) return GemmLauncher(runner, desc, kernel).run();
  // A Shape has no room for the axis of k.
  for (int64_t index = 0; index < desc.a.shape[0]; ++index) {
    const std::vector<View> inputs = entries(desc.inputs, index);
    const std::vector<View> outputs = entries(desc.outputs, index);
    const std::vector<View> operands = entries(std::array{desc.a, desc.b}, index);
    gemm(runner, {desc.program, operands[0], operands[1], inputs, desc.scalars, outputs}, kernel);
  }
}

void grouped_gemm(Backend& backend, Runner& runner, const GroupedGemmDesc& desc) {
  const bool cuts_rows = desc.axis == GroupedAxis::M;
  GemmProblem problem = problem_of(desc.gemm, runner.hardware());
  if (cuts_rows) problem.m = ceil_div(problem.m, desc.groups());
  problem.may_split = false;
  const GemmKernel kernel = select_gemm(problem, runner.hardware());
  GemmLauncher launcher(runner, desc.gemm, kernel, desc.axis, desc.ends);
  if (cuts_rows) {
    // An epilogue of its own would not know the groups.
    if (problem.k == 0 || !launcher.can_fuse()) return run_each_group(backend, desc);
    zero_rows(backend, desc, 0);
  }
  launcher.run();
}

}  // namespace tenfuse::webgpu
