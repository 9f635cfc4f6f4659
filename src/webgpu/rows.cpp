#include "webgpu/rows.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/arithmetic.hpp"
#include "webgpu/codegen.hpp"
#include "webgpu/lanes.hpp"

namespace tenfuse::webgpu {
namespace {

constexpr int64_t kExtent = 1;
constexpr int64_t kStateWords = 4;
constexpr int64_t kShortRow = 256;

/// An op, as a fold_*.wgsl file and its tensors.
struct Fold {
  const char* file;
  std::vector<Setting> settings{};
  std::vector<Argument> arguments{};
  /// The tensors of the rows' own shape but the output. Some may be written.
  std::vector<Operand> inputs{};
  View output{};
  /// Whether the output has the inputs' extent, rather than one element for each row.
  bool rewrites = false;
};

/// How rows are shared out among threads.
struct Split : Lanes {
  int64_t chunk = 0;
};

/// `views[0]` decides the arrangement; a chunk of each of them must fit a binding.
Split split_rows(const std::vector<View>& views, const Hardware& hardware) {
  const View& view = views[0];
  const int64_t extent = view.shape[kExtent];
  const int64_t rows = view.shape[0] * view.shape[2];
  const int64_t neighbours = view.shape[2] > 1 ? 2 : 0;
  Split split;
  split.across_rows = view.shape[neighbours] >= 16 &&
                      std::abs(view.strides[neighbours]) < std::abs(view.strides[kExtent]);
  // Barriers are dear on a CPU, and loops are not. A GPU is quickest over a short row with one
  // vector for each lane.
  const int64_t lane_elements = hardware.kind == AdapterKind::Software      ? 256
                                : extent <= kShortRow && !split.across_rows ? 4
                                                                            : 16;
  split.fit(extent, lane_elements);

  // Few rows are cut finer, for more threads. Either way a thread's loop is short, which keeps its
  // sum accurate, and within the 65,535 iterations after which lavapipe leaves a loop.
  const bool fills_the_gpu = (rows << split.lane_bits) >= hardware.busy_threads();
  split.chunk = int64_t{fills_the_gpu ? 1024 : 128} << split.lane_bits;
  for (const View& each : views) {
    split.chunk = std::min(split.chunk, longest_run(each, kExtent, hardware));
  }
  if (split.chunk >= 4) split.chunk = split.chunk / 4 * 4;
  return split;
}

/// A row's states lie side by side, so that a chunk of them always fits a
/// binding.
Scratch allocate_states(Runner& runner, const Shape& shape) {
  Scratch states = runner.scratch(DType::Int32, {shape.numel() * kStateWords});
  states.view.shape = shape;
  states.view.strides = {shape[2] * shape[kExtent] * kStateWords, kStateWords,
                         shape[kExtent] * kStateWords};
  return states;
}

enum class Source : uint8_t { Elements, ChunkStates, RowState };

/// One launch of rows.wgsl.
struct Pass {
  Source source = Source::Elements;
  Split split{};
  const View* states = nullptr;
  /// Where each chunk's state goes. Without it, this is the pass that writes the op's output.
  const View* saved = nullptr;
};

/// Adds the tensors that have a whole extent, and returns whether runs are four neighbours.
bool add_elements(Launch& launch, const Fold& fold, const Pass& pass, const Box& box) {
  for (const Operand& input : fold.inputs) {
    launch.operands.push_back({input.name, slice(input.view, box), input.role});
  }
  if (fold.rewrites && pass.saved == nullptr) {
    launch.operands.push_back({"output", slice(fold.output, box), Role::Write});
  }
  const bool packed = launch.work >= kFewElements && pass.split.chunk % 4 == 0 &&
                      is_packed(launch.operands[0].view, kExtent);
  for (Operand& operand : launch.operands) {
    operand.packed = packed && is_packed(operand.view, kExtent);
  }
  return packed;
}

Launch describe_pass(const Fold& fold, const Pass& pass, const Box& box) {
  const Split& split = pass.split;
  const Box chunks = box.in_chunks(kExtent, split.chunk);
  const bool saves = pass.saved != nullptr;
  const bool finishes = !saves && !fold.rewrites;
  Launch launch{.files = {"lanes.wgsl", "rows.wgsl", fold.file},
                .settings = fold.settings,
                .arguments = fold.arguments,
                .grid = chunks.shape,
                .work = box.shape.numel()};
  split.share_out(launch);

  const bool packed = pass.source != Source::ChunkStates && add_elements(launch, fold, pass, box);
  if (pass.states != nullptr) {
    launch.operands.push_back({"states", slice(*pass.states, box), Role::Read, true});
  }
  if (saves) launch.operands.push_back({"saved", slice(*pass.saved, chunks), Role::Write, true});
  if (finishes) launch.operands.push_back({"output", slice(fold.output, chunks), Role::Write});

  launch.settings.insert(launch.settings.end(), {{"absorbs", pass.source == Source::Elements},
                                                 {"merges", pass.source == Source::ChunkStates},
                                                 {"folds", pass.source != Source::RowState},
                                                 {"saves", saves},
                                                 {"finishes", finishes},
                                                 {"rewrites", !saves && fold.rewrites}});
  launch.arguments.insert(launch.arguments.end(), {{"extent", box.shape[kExtent]},
                                                   {"chunk", split.chunk},
                                                   {"packed", packed},
                                                   {"origin_low", box.origin[kExtent]},
                                                   {"origin_high", box.origin[kExtent] >> 32}});
  return launch;
}

void run_pass(Runner& runner, const Fold& fold, const Shape& shape, const Pass& pass) {
  runner.run(shape, {1, pass.split.chunk, 1},
             [&](const Box& box) { return describe_pass(fold, pass, box); });
}

void run_passes(Runner& runner, const Fold& fold, const Split& element_split) {
  Shape shape = fold.inputs[0].view.shape;
  Pass pass{.split = element_split};
  Scratch states;
  // Long rows shrink to their chunks' states, and so on: down to one chunk, from which the result
  // follows, or down to the one state with which the elements are rewritten.
  while (shape[kExtent] > pass.split.chunk ||
         (fold.rewrites && states.storage && shape[kExtent] > 1)) {
    Shape chunks = shape;
    chunks[kExtent] = ceil_div(shape[kExtent], pass.split.chunk);
    Scratch saved = allocate_states(runner, chunks);
    pass.saved = &saved.view;
    run_pass(runner, fold, shape, pass);
    states = std::move(saved);
    shape = chunks;
    pass = {Source::ChunkStates, split_rows({states.view}, runner.hardware()), &states.view};
  }
  if (fold.rewrites && states.storage) {
    shape = fold.inputs[0].view.shape;
    states.view.strides[kExtent] = 0;
    pass = {Source::RowState, element_split, &states.view};
  }
  run_pass(runner, fold, shape, pass);
}

/// The fold of `count` of the rows along `axis`, from `first` on.
Fold some_rows(Fold fold, int64_t axis, int64_t first, int64_t count) {
  const auto narrow = [&](View& view) {
    view.byte_offset += first * view.strides[axis] * itemsize(view.dtype);
    view.shape[axis] = count;
  };
  for (Operand& input : fold.inputs) narrow(input.view);
  narrow(fold.output);
  return fold;
}

void run_fold(Runner& runner, const Fold& fold) {
  std::vector<View> views;
  for (const Operand& input : fold.inputs) views.push_back(input.view);
  if (fold.rewrites) views.push_back(fold.output);
  const Split split = split_rows(views, runner.hardware());

  // Rows whose elements lie a binding apart have a state for each, and go a few at a time.
  const Shape& shape = views[0].shape;
  const int64_t chunks = ceil_div(shape[kExtent], split.chunk);
  const int64_t axis = shape[0] > shape[2] ? 0 : 2;
  if (chunks == 1 || shape[axis] == 1 ||
      shape[0] * chunks * shape[2] * kStateWords * 4 <= runner.hardware().binding_bytes) {
    return run_passes(runner, fold, split);
  }
  const int64_t half = shape[axis] / 2;
  run_fold(runner, some_rows(fold, axis, 0, half));
  run_fold(runner, some_rows(fold, axis, half, shape[axis] - half));
}

Scalar identity_of(ReduceOp op, bool is_real) {
  const Scalar real = identity(op);
  return is_real ? real : Scalar(real.to_int64());
}

/// A view of [rows, extent] or [extent], as [rows, extent, 1].
View over_rows(View view, const Shape& shape) {
  view.strides = {view.shape.size() == 2 ? view.strides[0] : 0, view.strides[-1], 0};
  view.shape = {shape[0], shape[1], 1};
  return view;
}

int64_t bits_of(double value) { return std::bit_cast<uint32_t>(static_cast<float>(value)); }

/// The fold over a norm's rows, with the weight and the statistics where it has them.
Fold norm_fold(const char* file, const View& input, const View& weight, const View& statistics,
               Role statistics_role, const View& output, bool centered) {
  const Shape& shape = input.shape;
  Fold fold{.file = file,
            .settings = {{"centered", centered},
                         {"weighted", weight.storage != nullptr},
                         {"has_statistics", statistics.storage != nullptr}},
            .arguments = {{"per_element", bits_of(1 / static_cast<double>(shape[1]))}},
            .inputs = {{"input", over_rows(input, shape)}},
            .output = over_rows(output, shape),
            .rewrites = true};
  if (weight.storage != nullptr) fold.inputs.push_back({"weight", over_rows(weight, shape)});
  if (statistics.storage != nullptr) {
    View column = over_rows(statistics, shape);
    const int64_t step = std::exchange(column.strides[kExtent], 0);
    for (const char* name : {"origin", "scale", "rest"}) {
      fold.inputs.push_back({name, column, statistics_role});
      column.byte_offset += step * itemsize(column.dtype);
    }
  }
  return fold;
}

}  // namespace

void reduce(Runner& runner, const ReduceDesc& desc) {
  const bool is_real = is_floating(desc.input.dtype);
  const DType total = is_real ? DType::Float32 : DType::Int64;
  const auto [low, high] = scalar_words(identity_of(desc.op, is_real), total);
  run_fold(runner,
           {.file = desc.op == ReduceOp::LogSumExp ? "fold_logsumexp.wgsl" : "fold_reduce.wgsl",
            .settings = {{.name = "combine", .text = combining_function(desc.op)},
                         {.name = "total", .text = type_suffix(total)},
                         {.name = "input_type", .text = type_suffix(desc.input.dtype)},
                         {.name = "output_type", .text = type_suffix(desc.output.dtype)}},
            .arguments = {{"identity_low", low}, {"identity_high", high}},
            .inputs = {{"input", desc.input}},
            .output = desc.output});
}

void argmax(Runner& runner, const ArgmaxDesc& desc) {
  run_fold(runner,
           {.file = "fold_argmax.wgsl",
            .settings = {{.name = "input_type", .text = type_suffix(desc.input.dtype)},
                         {.name = "rank_type", .text = type_suffix(rank_type(desc.input.dtype))}},
            .inputs = {{"input", desc.input}},
            .output = desc.output});
}

void softmax(Runner& runner, const SoftmaxDesc& desc) {
  run_fold(runner, {.file = "fold_softmax.wgsl",
                    .settings = {{"log", desc.log}},
                    .inputs = {{"input", desc.input}},
                    .output = desc.output,
                    .rewrites = true});
}

void softmax_backward(Runner& runner, const SoftmaxBackwardDesc& desc) {
  run_fold(runner, {.file = "fold_softmax_backward.wgsl",
                    .settings = {{"log", desc.log}},
                    .inputs = {{"input", desc.output}, {"grad", desc.grad}},
                    .output = desc.result,
                    .rewrites = true});
}

void norm(Runner& runner, const NormDesc& desc) {
  Fold fold = norm_fold("fold_norm.wgsl", desc.input, desc.weight, desc.statistics, Role::Write,
                        desc.output, desc.centered);
  const bool biased = desc.bias.storage != nullptr;
  if (biased) fold.inputs.push_back({"bias", over_rows(desc.bias, desc.input.shape)});
  fold.settings.push_back({"biased", biased});
  fold.arguments.push_back({"eps", bits_of(desc.eps)});
  run_fold(runner, fold);
}

void norm_backward(Runner& runner, const NormBackwardDesc& desc) {
  Fold fold = norm_fold("fold_norm_backward.wgsl", desc.input, desc.weight, desc.statistics,
                        Role::Read, desc.result, desc.centered);
  fold.inputs.push_back({"grad", over_rows(desc.grad, desc.input.shape)});
  run_fold(runner, fold);
}

}  // namespace tenfuse::webgpu
