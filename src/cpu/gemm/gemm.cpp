#include "cpu/gemm/gemm.hpp"

#include <algorithm>
#include <optional>
#include <vector>

#include "backend/blocks.hpp"
#include "cpu/gemm/lanes.hpp"
#include "cpu/gemm/macro_kernel.hpp"
#include "cpu/grid.hpp"
#include "cpu/hardware.hpp"
#include "cpu/quantized/gemm.hpp"
#include "cpu/thread_pool.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kPage = 4096;

/// Only a plain fold down the rows gives the same bits however the columns are cut.
bool depends_on_cuts(const ProgramOutput& output) {
  return output.axis == ReduceAxis::Columns || output.op == ReduceOp::LogSumExp;
}

/// Sums of integers are exact in any order.
bool is_batch_invariant(const GemmDesc& desc) {
  return get_batch_invariant() && is_floating(desc.a.dtype);
}

Method method_for(const GemmDesc& desc, const Loader* loader = nullptr) {
  const CompiledProgram& program = compiled(desc.program);
  const Shape batch = desc.batch_shape();
  Problem problem = {
      .dtype = desc.a.dtype,
      .batch = batch.numel(),
      .last_batch = batch.empty() ? 1 : batch[-1],
      .m = desc.m(),
      .n = desc.n(),
      .k = desc.k(),
      .a_along_k = desc.a.strides[-1] == 1 || desc.k() <= 1,
      .b_along_k = desc.b.strides[-2] == 1 || desc.k() <= 1,
      .a_aliases = desc.a.strides[-2] * itemsize(desc.a.dtype) % kPage == 0,
      .b_aliases = desc.b.strides[-1] * itemsize(desc.b.dtype) % kPage == 0,
      .has_sums = program.has_sums,
      .epilogue_cycles = program.cycles,
      .has_fixed_columns = std::ranges::any_of(desc.program.outputs(), depends_on_cuts),
      .a_is_loaded = loader != nullptr && !loader->is_b,
      .b_is_loaded = loader != nullptr && loader->is_b,
      .depth_granule = loader != nullptr ? loader->granule : 1,
      .is_batch_invariant = is_batch_invariant(desc)};
  if (loader != nullptr)
    (loader->is_b ? problem.b_along_k : problem.a_along_k) = loader->is_along_k;
  Machine machine = machine_for(problem.dtype);
  // The packed route does not round what is loaded to half precision, so nor may this.
  if (loader != nullptr && machine.ordered_gemv != nullptr)
    machine.ordered_gemv = &ordered_gemv_micro_kernel(DType::Float32);
  return choose_method(problem, machine);
}

Planes planes_of(const GemmDesc& desc) {
  return {.row_axis = desc.a.shape.size() - 2, .column_axis = desc.a.shape.size() - 1};
}

/// One GEMM, cut into cells and splits of k for the threads.
class Launch {
 public:
  /// `packed_b` is one plane. It and `loader` may be null.
  Launch(const GemmDesc& desc, const Method& method, const std::byte* packed_b,
         const Loader* loader = nullptr)
      : desc_(desc),
        method_(method),
        problem_(method.problem),
        packed_b_(packed_b),
        loader_(loader),
        bound_(desc, planes_of(desc)),
        type_(compute_type(problem_.dtype)) {}

  void run() {
    const int threads = workers_for(cycles_of(method_), INT32_MAX);
    const Blocking blocking = choose_blocking(method_, threads);
    const Extent whole = {problem_.m, problem_.n};
    std::optional<Sums> sums;
    if (problem_.has_sums) {
      const Extent cell = method_.splits > 1 ? Extent{whole.rows, kChunk} : blocking.cell;
      bound_.sums = &sums.emplace(desc_.program, desc_.outputs, whole, cell);
    }
    if (method_.splits > 1) {
      splits_ =
          Scratch(problem_.batch * method_.splits, whole.rows * padded_columns() * itemsize(type_));
    }

    multiply_cells(blocking, threads);
    if (method_.splits > 1) reduce_splits();
    if (sums) sums->finish();
  }

 private:
  Matrix oriented(const View& view, int64_t plane) const {
    const Matrix matrix = bound_.planes.matrix(view, plane);
    return method_.swapped ? matrix.transposed() : matrix;
  }

  int64_t padded_columns() const { return round_up(problem_.n, kChunk); }

  Matrix split_sums(int64_t plane, int64_t split) const {
    return Matrix::dense(splits_[plane * method_.splits + split], type_, padded_columns());
  }

  /// A thread's tasks mostly follow one another, so cells that share their B go down the columns.
  void multiply_cells(const Blocking& blocking, int threads) const {
    const Grid grid(problem_.batch * method_.splits, {problem_.m, problem_.n}, blocking.cell);
    const int workers = static_cast<int>(std::min<int64_t>(threads, grid.size()));
    const Scratch scratch(workers, MacroKernel::scratch_bytes(method_, blocking));
    std::vector<int64_t> kept_b(blocking.keeps_b ? workers : 0, -1);
    parallel_for(grid.size(), workers, [&](int64_t index, int worker) {
      if (!blocking.keeps_b) return multiply_cell(blocking, grid[index], scratch[worker], false);
      const Grid::Task task = grid.down_columns(index);
      const int64_t b = task.plane * problem_.n + task.region.column;
      multiply_cell(blocking, task, scratch[worker], kept_b[worker] == b);
      if (kept_b[worker] != b) kept_b[worker] = b;
    });
  }

  void multiply_cell(const Blocking& blocking, const Grid::Task& task, std::byte* scratch,
                     bool has_b) const {
    const int64_t plane = task.plane / method_.splits, split = task.plane % method_.splits;
    Operands operands = {
        .loaded = {loader_, plane, method_.swapped}, .packed_b = packed_b_, .has_b = has_b};
    if (problem_.k > 0 && !problem_.a_is_loaded)
      operands.a = oriented(method_.swapped ? desc_.b : desc_.a, plane);
    if (problem_.k > 0 && !problem_.b_is_loaded)
      operands.b = oriented(method_.swapped ? desc_.a : desc_.b, plane);
    operands.result =
        method_.splits > 1 ? split_sums(plane, split) : oriented(desc_.outputs[0], plane);
    std::optional<Interpreter> epilogue;
    if (method_.splits == 1 &&
        !(bound_.program.stores_bare_accumulator() && operands.result.has_dense_rows())) {
      operands.epilogue = &epilogue.emplace(bound_, plane);
    }
    MacroKernel(method_, blocking, operands, scratch).run(task.region, split);
  }

  /// Adds the splits in order, and runs the epilogue. A task with sums takes whole columns.
  void reduce_splits() const {
    const Extent whole = {problem_.m, problem_.n};
    const Extent cell = problem_.has_sums ? Extent{whole.rows, kChunk}
                                          : Extent{round_up(ceil_div(2048, whole.columns), kChunk),
                                                   padded_columns()};
    const Grid grid(problem_.batch, whole, cell);
    const ElementwiseKernel add = binary_kernel(BinaryOp::Add, type_);
    const auto cycles =
        static_cast<double>(problem_.batch * method_.splits * whole.rows * whole.columns);
    parallel_for(grid.size(), workers_for(cycles, grid.size()), [&](int64_t index, int /*worker*/) {
      const auto [plane, region] = grid[index];
      const Matrix total = split_sums(plane, 0).at(region);
      for (int64_t split = 1; split < method_.splits; ++split) {
        const Matrix term = split_sums(plane, split).at(region);
        add(total, {&total, &term}, {region.extent.rows, round_up(region.extent.columns, kChunk)});
      }
      Interpreter epilogue(bound_, plane);
      if (method_.swapped) return epilogue.run(region.transposed(), total.transposed());
      epilogue.run(region, total);
    });
  }

  const GemmDesc& desc_;
  const Method& method_;
  const Problem& problem_;
  const std::byte* packed_b_;
  const Loader* loader_;
  BoundProgram bound_;
  DType type_;
  Scratch splits_;
};

void launch(const GemmDesc& desc, const Method& method, const std::byte* packed_b) {
  if (method.route == Route::Lanes) return multiply_in_lanes(desc, method);
  Launch(desc, method, packed_b).run();
}

/// Whether all planes share one B, and the method would pack it. A swapped GEMM reads B once,
/// where it lies, and gains nothing.
bool packs_one_b(const GemmDesc& desc, const Method& method) {
  for (int64_t axis = 0; axis < desc.b.shape.size() - 2; ++axis) {
    if (desc.b.shape[axis] > 1 && desc.b.strides[axis] != 0) return false;
  }
  return method.route != Route::Lanes && !method.swapped && desc.k() > 0;
}

class Prepared final : public PreparedGemm {
 public:
  Prepared(const GemmDesc& desc, bool constant_b) : method_(method_for(desc)) {
    if (!constant_b || !packs_one_b(desc, method_)) return;
    packed_b_ = Scratch(1, whole_b_bytes(method_));
    pack_whole_b(method_, planes_of(desc).matrix(desc.b, 0), packed_b_[0]);
  }

  KernelChoice choice() const override {
    const MicroKernel& kernel = *method_.kernel;
    const GemmTile tile =
        method_.route == Route::Lanes ? GemmTile{1, method_.problem.n, method_.problem.k}
        : method_.swapped             ? GemmTile{kernel.columns(), kernel.rows, method_.depth}
                                      : GemmTile{kernel.rows, kernel.columns(), method_.depth};
    return {
        .target = std::string(name(hardware().isa)),
        .tile = tile,
        .reason = describe(method_) + (packed_b_[0] != nullptr ? "\nb was packed in advance" : "")};
  }

  void run(const GemmDesc& desc) const override {
    if (is_batch_invariant(desc) && !method_.problem.is_batch_invariant) return gemm(desc);
    launch(desc, method_, packed_b_[0]);
  }

 private:
  Method method_;
  Scratch packed_b_;
};

}  // namespace

Machine machine_for(DType dtype) {
  const MicroKernel &vector = vector_micro_kernel(dtype), *tiles = amx_micro_kernel(dtype);
  const bool widens = vector.a_dtype == DType::Float32 && tiles == nullptr;
  const bool is_wide_zen = hardware().isa == Isa::Avx512 && hardware().features.is_amd;
  return {&vector,
          &row_micro_kernel(dtype),
          &gemv_micro_kernel(dtype),
          tiles,
          hardware().caches,
          widens ? &ordered_gemv_micro_kernel(dtype) : nullptr,
          wide_gemv_micro_kernel(dtype),
          is_wide_zen ? kWideZenCosts : CoreCosts{}};
}

void gemm(const GemmDesc& desc) {
  if (has_blocks(desc.b) && desc.k() > 0) return quantized_gemm(desc);
  launch(desc, method_for(desc), nullptr);
}

void gemm(const GemmDesc& desc, const Loader& loader) {
  Launch(desc, method_for(desc, &loader), nullptr, &loader).run();
}

std::unique_ptr<PreparedGemm> prepare_gemm(const GemmDesc& desc, bool constant_b) {
  return std::make_unique<Prepared>(desc, constant_b);
}

}  // namespace tenfuse::cpu
