#include "cuda/gemm/launch.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "cuda/gemm/streaming.hpp"
#include "cuda/rows/reduce.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cuda {
namespace {

constexpr int64_t kMaxGridY = 65535;

Dim3 block_per_tile(const GemmProblem& problem, const Tiling& tiling) {
  if (problem.grouped == GroupedAxis::M) {
    const int64_t most_down = ceil_div(problem.m * problem.batch, tiling.rows) + problem.batch;
    return {static_cast<unsigned>(most_down * ceil_div(problem.n, tiling.columns))};
  }
  const int64_t layers = ceil_div(problem.batch, kMaxGridY);
  return {
      static_cast<unsigned>(ceil_div(problem.m, tiling.rows) * ceil_div(problem.n, tiling.columns)),
      static_cast<unsigned>(ceil_div(problem.batch, layers)), static_cast<unsigned>(layers)};
}

// Blocks that start while an earlier kernel is still running crowd onto whichever multiprocessors
// have room first. With this much shared memory, none can take more than its share of them.
int64_t shared_bytes_to_spread(const Dim3& grid, const Hardware& hardware) {
  if (hardware.compute_capability < 90) return 0;
  const int64_t share = ceil_div(int64_t{grid.x} * grid.y * grid.z, hardware.multiprocessors);
  return hardware.shared_bytes_per_multiprocessor / (share + 1);
}

const void* address_of(const View& live) { return live.storage == nullptr ? nullptr : live.data(); }

/// A reduced output's partial results, as [1, partials, results].
LineShape partials_of(Access access, const GemmDesc& desc, const Tiling& tiling) {
  if (access == Access::OverRows) return {1, ceil_div(desc.m(), tiling.epilogue_rows()), desc.n()};
  return {1, ceil_div(desc.n(), tiling.epilogue_columns()), desc.m()};
}

}  // namespace

GemmLauncher::GemmLauncher(Context& context, const Program& program, const GemmProblem& problem,
                           const GemmConfig& config)
    : context_(&context), config_(config), gemm_(load(gemm_source(program, problem, config))) {
  if (config.splits > 1) reduce_ = load(reduce_splits_source(program, problem));
  if (config.copied.any()) copier_.emplace(context, problem.dtype);
}

GemmLauncher::Step GemmLauncher::load(const GemmSource& source) const {
  const Tiling& tiling = source.tiling;
  const auto make_source = [&] {
    KernelSource made(source.text());
    if (source.program) made.programs.push_back(*source.program);
    return made;
  };
  KernelKey key = source.key();
  key.contracts = !get_batch_invariant();
  Step step{.source = source,
            .function = context_->kernel(key, make_source),
            .launch = {.block = {static_cast<unsigned>(tiling.threads())},
                       .shared_bytes = shared_bytes(source.problem, tiling),
                       .cluster = static_cast<unsigned>(tiling.cluster_size()),
                       .overlap = true}};
  if (tiling.kernel != GemmKernel::WarpgroupMma) {
    step.launch.grid = block_per_tile(source.problem, tiling);
    step.launch.shared_bytes = std::max(
        step.launch.shared_bytes, shared_bytes_to_spread(step.launch.grid, context_->hardware()));
    return step;
  }
  unsigned& blocks = step.launch.grid.x = static_cast<unsigned>(config_.blocks);
  if (step.launch.cluster > 1) {
    // A cluster needs neighbouring multiprocessors, and a GPU may have some that have none.
    const unsigned resident = std::max(context_->resident_clusters(step.function, step.launch), 1);
    blocks = std::min(blocks, resident * step.launch.cluster);
  }
  return step;
}

void GemmLauncher::launch(const GemmDesc& desc, const Windows& windows) const {
  if (!copier_) return multiply(desc, nullptr, windows);
  const GemmProblem& problem = gemm_.source.problem;
  GemmDesc aligned = desc;
  const int64_t a_axis = problem.a.k_major ? -1 : -2, b_axis = problem.b.k_major ? -2 : -1;
  std::array<std::shared_ptr<Storage>, 2> copies;
  if (config_.copied.a && config_.copied.b) {
    copies = copier_->copy(aligned.a, a_axis, aligned.b, b_axis);
  } else {
    copies[0] =
        config_.copied.a ? copier_->copy(aligned.a, a_axis) : copier_->copy(aligned.b, b_axis);
  }
  multiply(aligned, nullptr, windows);
}

void GemmLauncher::multiply(const GemmDesc& desc, const void* group_ends, const Windows& windows,
                            const GemmDesc* first_of_pair) const {
  if (reduce_) return run_split(*reduce_, desc, windows);
  const GemmProblem& problem = gemm_.source.problem;
  GemmArguments arguments({desc.m(), desc.n(), desc.k(), desc.k(), 0, problem.batch,
                           address_of(desc.live_m), address_of(desc.live_k), group_ends},
                          desc.batch_shape(), gemm_.source.batch_axes());
  arguments.add(desc.a);
  arguments.add(desc.b, true);
  arguments.first_of_pair = first_of_pair;
  run_with_epilogue(gemm_, arguments, desc, windows);
}

void GemmLauncher::run(const Step& step, const GemmArguments& arguments,
                       const PackedScalars& scalars, const Windows& windows) const {
  if (step.source.tiling.kernel == GemmKernel::WarpgroupMma) {
    TensorMaps maps;
    encode_tensor_maps(step.source.problem, step.source.tiling, arguments, maps, windows);
    context_->launch(step.function, step.launch, maps, arguments.words(), scalars, windows);
  } else if (is_streaming(step.source.tiling.kernel)) {
    TensorMap rows{};
    if (step.source.tiling.kernel == GemmKernel::WarpgroupStreaming)
      encode_map_of_a(step.source.problem, step.source.tiling, arguments, rows);
    context_->launch(step.function, step.launch, arguments.words(), scalars,
                     streaming_arguments(arguments.first_of_pair), rows);
  } else {
    context_->launch(step.function, step.launch, arguments.words(), scalars, windows);
  }
}

void GemmLauncher::run_with_epilogue(const Step& step, GemmArguments& arguments,
                                     const GemmDesc& desc, const Windows& windows) const {
  const std::span<const Slot> outputs = step.source.problem.epilogue.outputs();
  std::array<std::shared_ptr<Storage>, kMaxOutputs> partials;
  for (const View& input : desc.inputs) arguments.add(input);
  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    const auto [access, dtype] = outputs[slot];
    if (access != Access::OverRows && access != Access::OverColumns) {
      arguments.add(desc.outputs[slot]);
      continue;
    }
    const LineShape shape = partials_of(access, desc, step.source.tiling);
    partials[slot] = allocate_storage(context_->device(),
                                      shape.extent * shape.inner * itemsize(compute_type(dtype)));
    arguments.add(partials[slot]->handle(), access == Access::OverRows ? shape.inner : 1,
                  access == Access::OverRows ? 1 : shape.inner);
  }
  run(step, arguments, pack_scalars(desc.program, desc.scalars), windows);
  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    if (!partials[slot]) continue;
    const auto [access, dtype] = outputs[slot];
    const LineShape shape = partials_of(access, desc, step.source.tiling);
    const DType wide = compute_type(dtype);
    reduce_lines(
        *context_,
        {.reducer = reducer_for(desc.program.outputs()[slot].op), .input = wide, .output = dtype},
        shape, dense_lines(partials[slot]->handle(), shape, itemsize(wide)),
        desc.outputs[slot].data());
  }
}

void GemmLauncher::run_split(const Step& reduce, const GemmDesc& desc,
                             const Windows& windows) const {
  const GemmProblem& problem = reduce.source.problem;
  Shape shape = desc.batch_shape();
  shape.insert(0, config_.splits);
  Strides strides = contiguous_strides(shape);
  for (int64_t& stride : strides) stride *= problem.m * problem.n;
  const std::shared_ptr<Storage> workspace =
      allocate_storage(context_->device(), config_.splits * strides[0] * itemsize(problem.dtype));

  const int64_t span = config_.k_span(problem.k);
  GemmArguments first({problem.m, problem.n, problem.k, span, span, shape.numel(),
                       address_of(desc.live_m), nullptr, nullptr},
                      shape, gemm_.source.batch_axes());
  first.add(desc.a);
  first.add(desc.b, true);
  first.add(nullptr, 0, 0);  // The accumulator.
  first.add(workspace->handle(), problem.n, 1, strides);
  run(gemm_, first, {}, windows);

  GemmArguments second({problem.m, problem.n, config_.splits, 0, strides[0], problem.batch,
                        address_of(desc.live_m), nullptr, nullptr},
                       desc.batch_shape(), reduce.source.batch_axes());
  second.add(workspace->handle(), problem.n, 1, {strides.begin() + 1, strides.end()});
  second.add(nullptr, 0, 0);
  run_with_epilogue(reduce, second, desc, {});
}

}  // namespace tenfuse::cuda
