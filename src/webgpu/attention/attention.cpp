#include "webgpu/attention/attention.hpp"

#include <algorithm>

#include "webgpu/attention/pass.hpp"
#include "webgpu/codegen.hpp"

namespace tenfuse::webgpu {
namespace {

constexpr int64_t kWidest = 256;

/// Each sequence's range and offset as four words, grouped. It has no storage if none is given.
Scratch resolve_ranges(Runner& runner, Indexer& indexer, const AttentionDesc& desc) {
  struct Given {
    const char* name;
    const char* setting;
    const View& view;
  };
  const std::array<Given, 3> given = {{{"kv_start", "kv_start_type", desc.kv_start},
                                       {"kv_length", "kv_length_type", desc.kv_length},
                                       {"q_offset", "q_offset_type", desc.q_offset}}};
  if (std::ranges::all_of(given, [](const Given& each) { return each.view.storage == nullptr; })) {
    return {};
  }
  const int64_t batch = desc.query.shape[0];
  Scratch ranges = runner.scratch(DType::Int32, {batch, 4});
  runner.run({batch}, {}, [&](const Box& box) {
    const View part = slice(ranges.view, {{box.origin[0], 0}, {box.shape[0], 4}});
    Launch launch{.files = {"attention_ranges.wgsl", "per_place.wgsl"},
                  .arguments = {{"keys", desc.key.shape[2]}},
                  .operands = {{"ranges", part, Role::Write, true}},
                  .grid = {box.shape[0], 1}};
    for (const auto& [name, setting, view] : given) {
      const bool is_given = view.storage != nullptr;
      launch.settings.push_back({setting, 0, is_given ? type_suffix(view.dtype) : nullptr});
      if (!is_given) continue;
      View column = slice(view, box);
      column.shape.push_back(1);
      column.strides.push_back(0);
      launch.operands.push_back({name, column});
    }
    indexer.add_fault_record(launch, desc.op);
    launch.one_thread_per_place();
    return launch;
  });
  indexer.expect_faults();
  ranges.view.shape = {batch, desc.key.shape[1], 1, 4};
  ranges.view.strides = {4, 0, 0, 1};
  ranges.view = grouped(ranges.view, desc);
  return ranges;
}

/// [batch, heads, queries, 4]: see attention_summary.wgsl.
Scratch summarize_queries(Runner& runner, const AttentionBackwardDesc& desc) {
  const View& output = desc.forward.output;
  const Shape queries = {output.shape[0], output.shape[1], output.shape[2]};
  Scratch summaries = runner.scratch(DType::Float32, {queries[0], queries[1], queries[2], 4});
  runner.run(queries, {}, [&](const Box& box) {
    const bool has_grad_lse = desc.grad_lse.storage != nullptr;
    Launch launch{.files = {"attention_summary.wgsl", "per_place.wgsl"},
                  .settings = {{"has_grad_lse", has_grad_lse}},
                  .arguments = {{"width", output.shape[3]}},
                  .grid = box.shape,
                  .work = 2 * box.shape.numel() * output.shape[3]};
    const auto add = [&](const char* name, const View& view, Role role) {
      View part = view;
      if (view.shape.size() == 3) {
        part.shape.push_back(1);
        part.strides.push_back(0);
      }
      Box rows = box;
      rows.origin.push_back(0);
      rows.shape.push_back(part.shape[3]);
      part = slice(part, rows);
      launch.operands.push_back({name, part, role, is_packed(part, -1)});
    };
    add("grad", desc.grad, Role::Read);
    add("output", output, Role::Read);
    add("statistics", desc.forward.statistics, Role::Read);
    add("summaries", summaries.view, Role::Write);
    if (has_grad_lse) add("grad_lse", desc.grad_lse, Role::Read);
    launch.grid.push_back(1);
    launch.one_thread_per_place();
    return launch;
  });
  return summaries;
}

}  // namespace

bool supports(const AttentionDesc& desc) {
  const DType dtype = desc.query.dtype;
  return (dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16) &&
         std::max(desc.query.shape[-1], desc.value.shape[-1]) <= kWidest;
}

void attention(Runner& runner, Indexer& indexer, const AttentionDesc& desc) {
  const Scratch ranges = resolve_ranges(runner, indexer, desc);
  run(runner, {.desc = desc,
               .ranges = ranges.view,
               .qk = {grouped(desc.query, desc), grouped(desc.key, desc)},
               .pv = {.columns = grouped(desc.value, desc), .result = grouped(desc.output, desc)},
               .statistics = grouped(desc.statistics, desc)});
}

void attention_backward(Runner& runner, Indexer& indexer, const AttentionBackwardDesc& desc) {
  const AttentionDesc& forward = desc.forward;
  const Scratch ranges = resolve_ranges(runner, indexer, forward);
  const Scratch summaries = summarize_queries(runner, desc);
  const auto group = [&](const View& view) { return grouped(view, forward); };
  const View query = group(forward.query), key = group(forward.key);
  const View value = group(forward.value), grad = group(desc.grad);
  if (desc.d_query.storage != nullptr) {
    run(runner, {.desc = forward,
                 .ranges = ranges.view,
                 .qk = {query, key, group(desc.d_query)},
                 .pv = {grad, value},
                 .summaries = group(summaries.view)});
  }
  if (desc.d_key.storage != nullptr || desc.d_value.storage != nullptr) {
    // dV alone needs no gradient of the weights.
    run(runner, {.desc = forward,
                 .ranges = ranges.view,
                 .by_key = true,
                 .qk = {key, query, group(desc.d_key)},
                 .pv = {desc.d_key.storage != nullptr ? value : View{}, grad, group(desc.d_value)},
                 .summaries = group(summaries.view)});
  }
}

}  // namespace tenfuse::webgpu
