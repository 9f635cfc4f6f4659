#include "webgpu/attention/pass.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <string>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "webgpu/attention/select.hpp"
#include "webgpu/codegen.hpp"

namespace tenfuse::webgpu {
namespace {

// The axes of a pass's boxes. Between these lie batch and group.
constexpr int64_t kChunks = 0;
constexpr int64_t kHeads = 3;
constexpr int64_t kOwnRows = 4;

/// The multiply-adds of a launch, for each core: 20 ms on an H100, and well within a driver's two
/// seconds on a GPU that is far slower.
constexpr int64_t kMostWorkPerCore = int64_t{1} << 31;
constexpr int64_t kMultiplyAddsPerElementMoved = 16;
/// A window starts and ends on boundaries, so one of the same view elsewhere may be this much more.
constexpr int64_t kWindowSlack = 272;

bool exists(const View& view) { return view.storage != nullptr; }

int64_t float_bits(double number) { return std::bit_cast<uint32_t>(static_cast<float>(number)); }

struct Span {
  int64_t origin = 0;
  int64_t size = 0;
};

Span all_of(const View& view, int64_t axis) { return {0, view.shape[axis]}; }

/// The part of a grouped view in a box's heads.
View part_of(const View& view, const Box& box, Span rows, Span columns) {
  Box part = box.on_axes({1, 2, kHeads});
  for (const Span span : {rows, columns}) {
    part.origin.push_back(span.origin);
    part.shape.push_back(span.size);
  }
  return slice(view, part);
}

View rows_of(const View& view, const Box& box, Span rows) {
  return part_of(view, box, rows, all_of(view, -1));
}

AttentionProblem problem_of(const Pass& pass) {
  AttentionProblem problem = {.by_key = pass.by_key,
                              .rows = pass.qk.rows.shape[-2],
                              .columns = pass.qk.columns.shape[-2],
                              .heads = pass.qk.rows.shape[2],
                              .results = 0};
  for (const View* result : {&pass.qk.result, &pass.pv.result}) {
    if (!exists(*result)) continue;
    ++problem.results;
    problem.width = std::max(problem.width, result->shape[-1]);
  }
  return problem;
}

class PassRunner {
 public:
  PassRunner(Runner& runner, const Pass& pass)
      : runner_(runner),
        pass_(pass),
        desc_(pass.desc),
        problem_(problem_of(pass)),
        kernel_(select_attention(problem_, runner.hardware())),
        counts_from_start_(!pass.by_key && exists(desc_.kv_start)) {
    fit_bindings();
  }

  void run() const {
    const Results results = {pass_.qk.result, pass_.pv.result, pass_.statistics};
    if (splits() == 1) return run_into(results);

    std::array<Scratch, 3> partials;
    const auto partial = [&](size_t index, const View& like, int64_t width) {
      partials[index] = partials_for(like, width);
      return by_chunk(partials[index].view);
    };
    Results targets;
    for (size_t index = 0; index < 2; ++index) {
      const View& result = results[index];
      if (exists(result)) targets[index] = partial(index, result, result.shape[-1]);
    }
    if (is_forward()) targets[2] = partial(2, pass_.pv.result, 2);
    run_into(targets);
    for (size_t index = 0; index < 2; ++index) {
      if (exists(results[index])) merge(partials[index].view, partials[2].view, results[index]);
    }
  }

 private:
  /// Of the sides qk and pv, and the statistics. Each is grouped, or has an axis of chunks too.
  using Results = std::array<View, 3>;

  bool is_forward() const { return !exists(pass_.summaries); }
  int64_t chunks() const { return ceil_div(problem_.columns, kernel_.chunk); }
  /// The workgroups that add to each result.
  int64_t splits() const { return chunks() * (pass_.by_key ? problem_.heads / kernel_.heads : 1); }

  Shape space() const {
    const Shape& shape = pass_.qk.rows.shape;
    return {chunks(), shape[0], shape[1], problem_.heads, problem_.rows};
  }
  Shape granules() const { return {1, 1, 1, kernel_.heads, kernel_.tile_rows}; }

  /// Narrows what one workgroup reaches until it can be bound.
  void fit_bindings() {
    const Hardware& hardware = runner_.hardware();
    while (true) {
      Box tile = {Shape::filled(5, 0), granules()};
      tile.shape[kOwnRows] = std::min(tile.shape[kOwnRows], problem_.rows);
      const Launch launch = describe(tile, {pass_.qk.result, pass_.pv.result, pass_.statistics});
      int64_t bindings = is_forward() && !exists(pass_.statistics) && splits() > 1 ? 1 : 0;
      int64_t largest = 0;
      for (const Operand& operand : launch.operands) {
        if (operand.role == Role::Position) continue;
        ++bindings;
        largest = std::max(largest, window_of(operand.view).bytes + kWindowSlack);
      }
      if (bindings > hardware.storage_bindings) {
        fail<NotImplemented>(desc_.op, "needs ", bindings, " bindings, but this adapter has ",
                             hardware.storage_bindings);
      }
      if (largest <= hardware.binding_bytes) return;
      if (counts_from_start_) {
        counts_from_start_ = false;
      } else if (kernel_.heads > 1) {
        kernel_.heads = 1;
      } else if (kernel_.chunk > kBlockColumns) {
        kernel_.chunk = round_up(kernel_.chunk / 2, kBlockColumns);
      } else {
        fail<NotImplemented>(desc_.op, "a tile spans more than a binding of ",
                             hardware.binding_bytes, " bytes");
      }
    }
  }

  /// [splits, batch, groups, heads, rows, width], in which a row's splits are neighbours. With rows
  /// of keys there is one head.
  Scratch partials_for(const View& result, int64_t width) const {
    const Shape& shape = result.shape;
    const int64_t heads = pass_.by_key ? 1 : shape[2];
    Scratch partials =
        runner_.scratch(DType::Float32, {shape[0], shape[1], heads, shape[3], splits(), width});
    View& view = partials.view;
    view.shape = {splits(), shape[0], shape[1], heads, shape[3], width};
    view.strides.erase(4);
    view.strides.insert(0, width);
    return partials;
  }

  /// The same memory on the axes of `space`.
  View by_chunk(View partials) const {
    partials.shape[kChunks] = chunks();
    if (pass_.by_key) {
      partials.shape[kHeads] = problem_.heads;
      partials.strides[kHeads] = kernel_.heads == 1 ? chunks() * partials.strides[kChunks] : 0;
    }
    return partials;
  }

  void run_into(const Results& results) const {
    runner_.run(space(), granules(), [&](const Box& box) { return describe(box, results); });
  }

  void merge(const View& partials, const View& partial_statistics, const View& result) const {
    Shape shape = partials.shape;
    shape.erase(5);
    runner_.run(shape, {splits(), 1, 1, 1, 1}, [&](const Box& box) {
      Launch launch{
          .files = {"attention_merge.wgsl", "per_place.wgsl"},
          .settings = {{"weighted", is_forward()}, {"has_statistics", exists(pass_.statistics)}},
          .arguments = {{"splits", splits()}},
          .operands = {{"partials", result_in(partials, box)},
                       {"result", result_in(result, box), Role::Write}},
          .grid = box.shape};
      if (is_forward()) {
        launch.operands.push_back({"partial_statistics", result_in(partial_statistics, box)});
      }
      if (exists(pass_.statistics)) {
        launch.operands.push_back({"statistics", result_in(pass_.statistics, box), Role::Write});
      }
      launch.grid[kChunks] = 1;
      launch.grid.push_back(result.shape[-1]);
      launch.work = launch.grid.numel() * splits();
      launch.one_thread_per_place();
      return launch;
    });
  }

  static View result_in(const View& result, Box box) {
    if (result.shape.size() == 5)
      return rows_of(result, box, {box.origin[kOwnRows], box.shape[kOwnRows]});
    box.origin.push_back(0);
    box.shape.push_back(result.shape[-1]);
    return slice(result, box);
  }

  Span columns_in(const Box& box) const {
    if (counts_from_start_) return {0, problem_.columns};
    const int64_t first = box.origin[kChunks] * kernel_.chunk;
    return {first, std::min(box.shape[kChunks] * kernel_.chunk, problem_.columns - first)};
  }

  Launch describe(const Box& box, const Results& results) const {
    const Span rows = {box.origin[kOwnRows], box.shape[kOwnRows]}, columns = columns_in(box);
    const int64_t threads = kernel_.threads();
    Launch launch{
        .files = {"attention_tile.wgsl", "attention_scores.wgsl",
                  is_forward() ? "attention_forward.wgsl" : "attention_backward.wgsl"},
        .settings = {{"threads", threads},
                     {"tile_rows", kernel_.tile_rows},
                     {"row_quads", kernel_.row_quads},
                     {"sum_quads", kernel_.sum_quads},
                     {"factor_turns", ceil_div(kernel_.tile_rows + kBlockColumns, threads)},
                     {"term_turns", 4 * kernel_.part_width() / threads},
                     {"unrolled", kernel_.unrolled},
                     {"by_key", pass_.by_key},
                     {"folds", !pass_.by_key && kernel_.heads > 1},
                     {"class_side", kAttentionBlock}},
        .arguments = {{"rows", rows.size},
                      {"row_origin", rows.origin},
                      {"columns", columns.size},
                      {"column_origin", columns.origin},
                      {"keys", desc_.key.shape[2]},
                      {"heads", kernel_.heads},
                      {"chunk", kernel_.chunk},
                      {"first_chunk", box.origin[kChunks]},
                      {"counts_from_start", counts_from_start_},
                      {"causal", desc_.causal},
                      {"qk_width", desc_.query.shape[3]},
                      {"pv_width", desc_.value.shape[3]},
                      {"scale", float_bits(desc_.scale)},
                      {"keep_scale", float_bits(desc_.keep ? desc_.keep_scale : 1)},
                      {"zero", 0}},
        .grid = box.in_chunks(kHeads, kernel_.heads).in_chunks(kOwnRows, kernel_.tile_rows).shape};
    launch.grid.push_back(ceil_div(problem_.width, kernel_.part_width()));
    add_sides(launch, box, rows, columns);
    add_results(launch, box, results);
    add_masks(launch, box, pass_.by_key ? columns : rows, pass_.by_key ? rows : columns);
    set_work(launch);
    return launch;
  }

  /// `flag` is `has_` and the operand's name. `place` gives the launch's part of `view`.
  template <class Place>
  static void add_optional(Launch& launch, const char* flag, const View& view, Role role,
                           const Place& place) {
    launch.settings.push_back({flag, exists(view)});
    if (!exists(view)) return;
    const View part = place(view);
    launch.operands.push_back({std::string(flag).substr(4), part, role, is_packed(part, -1)});
  }

  void add_sides(Launch& launch, const Box& box, Span rows, Span columns) const {
    const auto add = [&](const char* flag, const View& view, Span span) {
      add_optional(launch, flag, view, Role::Read,
                   [&](const View& whole) { return rows_of(whole, box, span); });
    };
    add("has_qk_rows", pass_.qk.rows, rows);
    add("has_qk_columns", pass_.qk.columns, columns);
    add("has_pv_rows", pass_.pv.rows, rows);
    add("has_pv_columns", pass_.pv.columns, columns);
    launch.settings.push_back(
        {"aligned", desc_.query.shape[3] % 4 == 0 && desc_.value.shape[3] % 4 == 0});
    add("has_summaries", pass_.summaries, pass_.by_key ? columns : rows);
    add("has_ranges", pass_.ranges, {0, 1});
  }

  static void add_results(Launch& launch, const Box& box, const Results& results) {
    constexpr std::array kFlags = {"has_qk_result", "has_pv_result", "has_statistics"};
    for (size_t index = 0; index < results.size(); ++index) {
      add_optional(launch, kFlags[index], results[index], Role::Write,
                   [&](const View& whole) { return result_in(whole, box); });
    }
  }

  void add_masks(Launch& launch, const Box& box, Span queries, Span keys) const {
    const View blocks = grouped(desc_.blocks, desc_);
    launch.settings.push_back({"has_blocks", exists(blocks)});
    if (exists(blocks)) {
      launch.operands.push_back({"blocks", rows_of(blocks, box, all_of(blocks, -2))});
    }
    if (desc_.mask_mod && !pass_.by_key) {
      launch.operands.push_back({"seen", rows_of(grouped(desc_.seen, desc_), box, keys)});
    }
    const auto add = [&](const char* flag, const std::optional<ScoreProgram>& function) {
      launch.settings.push_back({flag, function.has_value()});
      if (!function) return;
      const std::string prefix = std::string(flag).substr(4) + "_";
      launch.functions.push_back({prefix, function->program, function->scalars});
      for (size_t slot = 0; slot < function->inputs.size(); ++slot) {
        const InputSource source = function->program.inputs()[slot].source;
        if (source == InputSource::Accumulator) continue;
        launch.operands.push_back(
            {prefix + input_name(slot),
             part_of(grouped(function->inputs[slot], desc_), box, queries, keys),
             source == InputSource::Position ? Role::Position : Role::Read});
      }
    };
    add("has_score_mod", desc_.score_mod);
    add("has_mask_mod", desc_.mask_mod);
    add("has_keep", desc_.keep);
    launch.settings.push_back({"has_slopes", !is_forward() && desc_.score_mod &&
                                                 desc_.score_mod->program.outputs().size() > 1});
  }

  void set_work(Launch& launch) const {
    const int64_t depth = desc_.query.shape[3] +
                          (exists(pass_.pv.rows) ? desc_.value.shape[3] : 0) +
                          problem_.results * kernel_.part_width();
    const int64_t each =
        kernel_.tile_rows * kernel_.chunk * (pass_.by_key ? kernel_.heads : 1) * depth;
    const int64_t most = std::max<int64_t>(runner_.hardware().cores() * kMostWorkPerCore / each, 1);
    launch.workgroups = launch.grid.numel();
    launch.surplus_workgroups = std::max<int64_t>(launch.workgroups - most, 0);
    launch.work = std::min(launch.workgroups, most) * each / kMultiplyAddsPerElementMoved;
  }

  Runner& runner_;
  const Pass& pass_;
  const AttentionDesc& desc_;
  AttentionProblem problem_;
  AttentionKernel kernel_;
  /// Whether chunks of keys count from a sequence's `kv_start`, so that its bits do not depend on
  /// where it lies. Only the device knows that place, so every launch must then bind all the keys.
  bool counts_from_start_;
};

}  // namespace

View grouped(const View& view, const AttentionDesc& desc) {
  View result = view;
  if (view.shape.size() < 3) return result;
  const int64_t groups = desc.key.shape[1], heads = desc.query.shape[1] / groups;
  if (view.shape.size() == 3) {
    result.shape.push_back(1);
    result.strides.push_back(0);
  }
  const bool is_shared = view.shape[1] == groups;
  result.shape[1] = groups;
  result.strides[1] *= is_shared ? 1 : heads;
  result.shape.insert(2, heads);
  result.strides.insert(2, is_shared ? 0 : view.strides[1]);
  return result;
}

void run(Runner& runner, const Pass& pass) { PassRunner(runner, pass).run(); }

}  // namespace tenfuse::webgpu
