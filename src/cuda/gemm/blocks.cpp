#include "cuda/gemm/blocks.hpp"

#include "core/block_layout.hpp"
#include "core/fail.hpp"
#include "cuda/rows/lines.hpp"
#include "cuda/runtime/codegen.hpp"

namespace tenfuse::cuda {

std::string format_text(QuantFormat format) {
  const BlockLayout& layout = layout_of(format);
  const auto field = [](const BitField& bits) {
    return concat("BitField<", bits.offset, ", ", bits.bits, ", ", bits.run, ">;\n");
  };
  const auto choice = [](const char* name, const char* type, auto value) {
    return concat("  static constexpr auto ", name, " = ", type, "(", static_cast<int>(value),
                  ");\n");
  };
  return concat("struct Format {\n  using Low = ", field(layout.low),
                "  using High = ", field(layout.high), choice("kSize", "int", layout.size),
                choice("kBytes", "int", layout.bytes), choice("kLevels", "Levels", layout.levels),
                choice("kZero", "int", layout.zero), choice("kScale", "BlockScale", layout.scale),
                choice("kScaleOffset", "int", layout.scale_offset),
                choice("kGroupScales", "GroupScales", layout.group_scales),
                choice("kGroupOffset", "int", layout.group_offset),
                choice("kGroup", "int", layout.group), "};\n");
}

View bytes_of(const View& b) {
  const Blocks& blocks = *b.storage->blocks();
  const BlockLayout& layout = layout_of(blocks.format);
  const auto in_bytes = [&](int64_t weights) { return weights / layout.size * layout.bytes; };
  View bytes{blocks.storage.get(), blocks.byte_offset + in_bytes(b.byte_offset / itemsize(b.dtype)),
             DType::UInt8, b.shape, b.strides};
  for (int64_t& stride : bytes.strides) stride = in_bytes(stride);
  bytes.shape[-2] = in_bytes(b.shape[-2]);
  bytes.strides[-2] = 1;
  return bytes;
}

std::string dequantize_source(QuantFormat format, DType dtype) {
  return concat("#include \"common/block_layout.cuh\"\n#include \"common/numeric.cuh\"\n",
                format_text(format), "using Element = ", type_name(dtype),
                ";\n#include \"gemm/dequantize.cuh\"\n");
}

void launch_dequantize(Context& context, const BlocksDesc& desc) {
  constexpr int64_t kWeightsOfAThread = 8;
  const DType dtype = desc.values.dtype;
  const Function function = context.kernel(
      {"dequantize", {static_cast<int64_t>(desc.format), static_cast<int64_t>(dtype)}},
      [&] { return dequantize_source(desc.format, dtype); });
  const int64_t count = desc.values.shape.numel();
  context.launch(function, launch_of(count / kWeightsOfAThread), desc.blocks.data(),
                 desc.values.data(), count);
}

}  // namespace tenfuse::cuda
