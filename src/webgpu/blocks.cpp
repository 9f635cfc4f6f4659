#include "webgpu/blocks.hpp"

#include <algorithm>

#include "core/block_layout.hpp"
#include "core/layout.hpp"
#include "webgpu/text_template.hpp"

namespace tenfuse::webgpu {
namespace {

/// Four neighbours have their bits in four neighbouring bytes, or all in one.
constexpr bool has_quads(const BitField& field) {
  return field.bits == 0 || field.run % 4 == 0 || (field.run == 1 && field.period() % 4 == 0);
}

static_assert(std::ranges::all_of(kBlockLayouts, [](const BlockLayout& layout) {
  return has_quads(layout.low) && has_quads(layout.high) && layout.group % kLeastGroup == 0;
}));

Scope scope_of(std::initializer_list<std::pair<const char*, int64_t>> numbers) {
  Scope scope;
  for (const auto& [name, number] : numbers) scope.words[name] = std::to_string(number);
  return scope;
}

}  // namespace

View bytes_of_blocks(const View& view) {
  const Blocks& blocks = *blocks_of(view);
  const BlockLayout& layout = layout_of(blocks.format);
  const int64_t dense_bytes = layout.size * itemsize(view.dtype);
  const int64_t end = view.byte_offset + byte_range(view.shape, view.strides, view.dtype).size();
  const int64_t first = view.byte_offset / dense_bytes, count = (end - 1) / dense_bytes + 1 - first;
  return {blocks.storage.get(),
          blocks.byte_offset + first * layout.bytes,
          DType::UInt8,
          {count * layout.bytes},
          {1}};
}

int64_t weights_skipped(const View& view) {
  return view.byte_offset / itemsize(view.dtype) % layout_of(blocks_of(view)->format).size;
}

std::string block_loads(const Operand& operand, std::string_view text) {
  const BlockLayout& layout = layout_of(blocks_of(operand.view)->format);
  Scope scope = scope_of({{"packed", operand.packed},
                          {"size", layout.size},
                          {"bytes", layout.bytes},
                          {"group", layout.group},
                          {"zero", layout.zero},
                          {"is_signed", layout.levels == Levels::Signed},
                          {"is_e2m1", layout.levels == Levels::E2M1},
                          {"magnitudes", kE2M1Magnitudes},
                          {"scale_offset", layout.scale_offset},
                          {"has_exponent", layout.scale == BlockScale::Exponent},
                          {"group_offset", layout.group_offset},
                          {"has_group_scales", layout.group_scales != GroupScales::None},
                          {"has_minima", layout.group_scales == GroupScales::SixBitsWithMinima}});
  scope.words["name"] = operand.name;
  int lowest = 0;
  for (const BitField& field : {layout.low, layout.high}) {
    if (field.bits == 0) continue;
    scope.lists["fields"].push_back(scope_of({{"offset", field.offset},
                                              {"bits", field.bits},
                                              {"run", field.run},
                                              {"period", field.period()},
                                              {"mask", field.mask()},
                                              {"lowest", lowest},
                                              {"shares_bytes", field.run == 1}}));
    lowest += field.bits;
  }
  return expand(text, scope);
}

}  // namespace tenfuse::webgpu
