#include "webgpu/scan.hpp"

#include "webgpu/codegen.hpp"
#include "webgpu/lanes.hpp"

namespace tenfuse::webgpu {
namespace {

constexpr int64_t kScanned = 1;

struct ScanSplit : Lanes {
  /// A lane's elements.
  int64_t span = 0;
  int64_t chunk = 0;
};

ScanSplit split_lines(const ScanDesc& desc, const Hardware& hardware) {
  const Shape& shape = desc.input.shape;
  ScanSplit split;
  split.across_rows = shape[2] >= 16;
  split.span = hardware.kind == AdapterKind::Software ? 256 : 16;
  split.fit(shape[kScanned], split.span);
  split.chunk =
      std::min({split.span << split.lane_bits, longest_run(desc.input, kScanned, hardware),
                longest_run(desc.output, kScanned, hardware)});
  if (split.chunk >= 4) split.chunk = split.chunk / 4 * 4;
  return split;
}

/// Saves each chunk's total in `totals`, or, if it `writes`, finds there the total of the chunks
/// before it. Lines of one chunk have no `totals`.
void run_pass(Runner& runner, const ScanDesc& desc, const ScanSplit& split, const View* totals,
              bool writes) {
  runner.run(desc.input.shape, {1, split.chunk, 1}, [&](const Box& box) {
    const Box chunks = box.in_chunks(kScanned, split.chunk);
    Launch launch{.files = {"lanes.wgsl", "scan.wgsl"},
                  .settings = {{.name = "value", .text = type_suffix(desc.input.dtype)},
                               {.name = "combine", .text = desc.product ? "multiply" : "add"},
                               {"identity", desc.product},
                               {"writes", writes},
                               {"continues", totals != nullptr}},
                  .arguments = {{"extent", box.shape[kScanned]},
                                {"chunk", split.chunk},
                                {"span", split.span},
                                {"is_first", box.origin[kScanned] == 0}},
                  .operands = {{"input", slice(desc.input, box)}},
                  .grid = chunks.shape,
                  .work = box.shape.numel()};
    split.share_out(launch);
    if (writes) launch.operands.push_back({"output", slice(desc.output, box), Role::Write});
    for (Operand& operand : launch.operands) {
      operand.packed =
          launch.work >= kFewElements && split.chunk % 4 == 0 && is_packed(operand.view, kScanned);
    }
    if (totals != nullptr) {
      launch.operands.push_back({writes ? "earlier" : "totals", slice(*totals, chunks),
                                 writes ? Role::Read : Role::Write});
    }
    return launch;
  });
}

}  // namespace

void scan(Runner& runner, const ScanDesc& desc) {
  const ScanSplit split = split_lines(desc, runner.hardware());
  Shape chunks = desc.input.shape;
  chunks[kScanned] = ceil_div(chunks[kScanned], split.chunk);
  if (chunks[kScanned] == 1) return run_pass(runner, desc, split, nullptr, true);

  // Each total is saved one place further on, where the next chunk looks for it.
  const Scratch earlier =
      runner.scratch_lines(desc.input.dtype, {chunks[0], chunks[kScanned] + 1, chunks[2]});
  const View totals = slice(earlier.view, {{0, 1, 0}, chunks});
  run_pass(runner, desc, split, &totals, false);
  scan(runner, {totals, totals, desc.product});
  run_pass(runner, desc, split, &earlier.view, true);
}

}  // namespace tenfuse::webgpu
