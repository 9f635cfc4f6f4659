#include "backend/blocks.hpp"

#include <algorithm>
#include <bit>
#include <set>
#include <vector>

#include "backend/dispatch.hpp"
#include "core/block_layout.hpp"
#include "core/layout.hpp"
#include "expr/compile.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse {
namespace {

constexpr int64_t kMostScratchBytes = 64 << 20;
constexpr int64_t kColumnsPerPart = 256;

enum Slot : uint8_t { Place, Low, High, Scale, MinimumScale, Group0, Group1, Group2, SlotCount };

Expr integer(Slot slot) { return Expr::operand(slot).astype(DType::Int32); }
Expr single(const Expr& value) { return value.astype(DType::Float32); }

Expr bits_of(const BitField& field, Slot slot) {
  if (field.bits == 8) return integer(slot);
  const int run_bits = std::countr_zero(static_cast<unsigned>(field.run));
  const Expr shift = ((integer(Place) & (field.period() - 1)) >> run_bits) * field.bits;
  return (integer(slot) >> shift) & field.mask();
}

Expr level_of(const BlockLayout& layout) {
  Expr code = bits_of(layout.low, Low);
  if (layout.high.bits > 0) code = code | (bits_of(layout.high, High) << layout.low.bits);
  if (layout.levels != Levels::E2M1) return single(code - layout.zero);
  const Expr magnitude = (static_cast<int32_t>(kE2M1Magnitudes) >> ((code & 7) * 4)) & 15;
  return single(where(code > 7, -magnitude, magnitude));
}

/// A GPU's `exp2` is not exact, and a constant may not be subnormal.
Expr times_power_of_two(Expr value, const Expr& biased) {
  const auto factor = [&](int bit, double set, double clear) {
    return single(where((biased & bit) != 0, set, clear));
  };
  const Expr rising = single(1 << (biased & 15)) * factor(16, 0x1p16, 1) * factor(32, 0x1p32, 1);
  value = value * rising * factor(128, 1, 0x1p-64);
  return value * (factor(64, 0x1p64, 1) * factor(128, 1, 0x1p-64));
}

Expr weight_of(const BlockLayout& layout) {
  const Expr level = level_of(layout), scale = single(Expr::operand(Scale));
  if (layout.scale == BlockScale::Exponent) return times_power_of_two(level, integer(Scale));
  if (layout.group_scales == GroupScales::None) return scale * level;
  if (layout.group_scales == GroupScales::Int8) return scale * single(integer(Group0)) * level;
  const auto six_bits = [&](const Expr& own, const Expr& halves) {
    return single(where(integer(Place) < layout.size / 2, own & 63, halves | ((own >> 6) << 4)));
  };
  return scale * six_bits(integer(Group0), integer(Group2) & 15) * level -
         single(Expr::operand(MinimumScale)) * six_bits(integer(Group1), integer(Group2) >> 4);
}

/// The steps of the axes into which a block is cut, largest first: along each, every field's byte
/// has a stride.
Shape steps_of(const BlockLayout& layout) {
  std::set<int64_t, std::greater<>> steps = {1, layout.group};
  for (const BitField& field : {layout.low, layout.high}) {
    if (field.bits > 0) steps.insert({field.run, field.period()});
  }
  if (layout.group_scales == GroupScales::SixBitsWithMinima) steps.insert(layout.size / 2);
  steps.erase(layout.size);
  return std::vector<int64_t>(steps.begin(), steps.end());
}

bool can_cut_columns(const GemmDesc& desc) {
  const auto is_position = [](const ProgramArgument& input) {
    return input.source == InputSource::Position;
  };
  return desc.b.shape.size() == 2 && desc.b.strides[0] == 1 && desc.k() > 0 &&
         std::ranges::none_of(desc.program.inputs(), is_position) &&
         std::ranges::none_of(desc.program.outputs(), &ProgramOutput::is_reduced);
}

View columns_of(View view, int64_t first, int64_t count) {
  view.byte_offset += first * view.strides[1] * itemsize(view.dtype);
  view.shape[1] = count;
  return view;
}

}  // namespace

void dequantize_by_map(const BlocksDesc& desc) {
  const BlockLayout& layout = layout_of(desc.format);
  const Shape steps = steps_of(layout);
  Shape shape = {desc.blocks.shape[0]};
  for (int64_t axis = 0; axis < steps.size(); ++axis)
    shape.push_back((axis == 0 ? layout.size : steps[axis - 1]) / steps[axis]);

  const auto view = [&](const View& base, int64_t block_step, DType dtype, const auto& byte_of) {
    Strides strides = {block_step / itemsize(dtype)};
    for (const int64_t step : steps)
      strides.push_back((byte_of(static_cast<int>(step)) - byte_of(0)) / itemsize(dtype));
    return View{base.storage, base.byte_offset + byte_of(0), dtype, shape, strides};
  };
  const auto bytes = [&](DType dtype, const auto& byte_of) {
    return view(desc.blocks, layout.bytes, dtype, byte_of);
  };
  const auto dense = [&](const View& base, int64_t block_step, DType dtype) {
    return view(base, block_step * itemsize(dtype), dtype,
                [&](int weight) { return weight * itemsize(dtype); });
  };
  const auto codes = [&](const BitField& field) {
    return bytes(layout.levels == Levels::Signed ? DType::Int8 : DType::UInt8,
                 [&](int weight) { return field.bits > 0 ? field.byte_of(weight) : 0; });
  };
  const auto scale = [&](int skipped) {
    return bytes(layout.scale == BlockScale::Float16 ? DType::Float16 : DType::UInt8,
                 [&](int /*weight*/) { return layout.scale_offset + skipped; });
  };
  const auto group = [&](int skipped) {
    const bool is_byte = layout.group_scales == GroupScales::Int8;
    return bytes(is_byte ? DType::Int8 : DType::UInt8, [&](int weight) {
      return layout.group_offset + skipped + weight / layout.group % (is_byte ? layout.size : 4);
    });
  };
  const auto nothing = std::make_shared<Storage>(desc.blocks.storage->device(), nullptr, 0);
  const std::array<View, SlotCount> slots = {dense({nothing.get()}, 0, DType::Int64),
                                             codes(layout.low),
                                             codes(layout.high),
                                             scale(0),
                                             scale(2),
                                             group(0),
                                             group(4),
                                             group(8)};

  std::array<OperandType, SlotCount> types;
  for (int slot = 0; slot < SlotCount; ++slot) {
    using Kind = OperandType::Kind;
    types[slot] = {slot == Place ? Kind::Position : Kind::Tensor, slots[slot].dtype};
  }
  const auto make = [](QuantFormat format, DType dtype) {
    return Result{weight_of(layout_of(format)), dtype};
  };
  const Program& program = cached_formula(make, desc.format, desc.values.dtype).for_operands(types);
  std::vector<View> inputs;
  for (const ProgramArgument& input : program.inputs()) inputs.push_back(slots[input.operand]);
  const View output = dense(desc.values, layout.size, desc.values.dtype);
  dispatch(MapDesc{.program = program, .shape = shape, .inputs = inputs, .outputs = {&output, 1}});
}

void run_dequantized(const GemmDesc& desc, const std::function<void(const GemmDesc&)>& run) {
  const Blocks& blocks = *desc.b.storage->blocks();
  const BlockLayout& layout = layout_of(blocks.format);
  const int64_t dense_bytes = layout.size * itemsize(desc.b.dtype);
  const int64_t count = byte_range(desc.b.shape, desc.b.strides, desc.b.dtype).size() / dense_bytes;
  const auto scratch = allocate_storage(desc.b.storage->device(), count * dense_bytes);
  if (count > 0) {
    const int64_t first = blocks.byte_offset + desc.b.byte_offset / dense_bytes * layout.bytes;
    dispatch_dequantize(
        {blocks.format,
         {blocks.storage.get(), first, DType::UInt8, {count, layout.bytes}, {layout.bytes, 1}},
         {scratch.get(), 0, desc.b.dtype, {count, layout.size}, {layout.size, 1}}});
  }
  GemmDesc dense = desc;
  dense.b.storage = scratch.get();
  dense.b.byte_offset = 0;
  run(dense);
}

void run_dequantized_in_parts(const GemmDesc& desc,
                              const std::function<void(const GemmDesc&)>& run) {
  if (!can_cut_columns(desc)) return run_dequantized(desc, run);
  const int64_t fitting = kMostScratchBytes / (desc.k() * itemsize(desc.b.dtype));
  const int64_t width = std::max<int64_t>(fitting / kColumnsPerPart, 1) * kColumnsPerPart;
  for (int64_t first = 0; first < desc.n(); first += width) {
    const int64_t count = std::min(width, desc.n() - first);
    const auto cut = [&](std::span<const View> views) {
      std::vector<View> parts;
      for (const View& view : views) parts.push_back(columns_of(view, first, count));
      return parts;
    };
    const std::vector<View> inputs = cut(desc.inputs), outputs = cut(desc.outputs);
    GemmDesc part = desc;
    part.b = columns_of(desc.b, first, count);
    part.inputs = inputs;
    part.outputs = outputs;
    run_dequantized(part, run);
  }
}

}  // namespace tenfuse
