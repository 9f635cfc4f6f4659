#include "cuda/runtime/codegen.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace tenfuse::cuda {
namespace {

using Kind = Instruction::Kind;

std::string_view reduced_name(ReduceAxis axis) {
  switch (axis) {
    case ReduceAxis::Rows:
      return "Reduced::OverRows";
    case ReduceAxis::Columns:
      return "Reduced::OverColumns";
    case ReduceAxis::None:
      break;
  }
  return "Reduced::None";
}

uint64_t bits_as(DType type, const Scalar& value) {
  uint64_t bits = 0;
  value.store(&bits, type);
  return bits;
}

// Bits, because infinities and NaN have no literal.
std::string constant(const Instruction& instruction) {
  return concat("from_word<", type_name(instruction.type), ">(0x", std::hex,
                bits_as(instruction.type, instruction.constant), "ull) /* ", std::dec,
                instruction.constant, " */");
}

std::string expression(const Instruction& instruction) {
  const auto [a, b, c] = instruction.arguments;
  const std::string_view type = type_name(instruction.type);
  switch (instruction.kind) {
    case Kind::Input:
      return concat("get<", instruction.slot, ">(inputs)");
    case Kind::Scalar:
      return concat("from_word<", type, ">(scalars[", instruction.slot, "])");
    case Kind::Unary:
      return concat("Ops::", name(instruction.unary), "(v", a, ")");
    case Kind::Binary:
      if (instruction.binary == BinaryOp::NextAfter) {
        return concat("Ops::nextafter<", type_name(instruction.dtype), ">(v", a, ", v", b, ")");
      }
      return concat("Ops::", name(instruction.binary), "(v", a, ", v", b, ")");
    case Kind::Select:
      return concat("v", a, " != 0 ? v", b, " : v", c);
    case Kind::Cast:
      return concat("cast<", type_name(instruction.dtype), ">(v", a, ")");
    case Kind::Random:
      return concat("random_uniform<", type, ">(v", a, ", v", b, ")");
    case Kind::Constant:
      break;
  }
  return constant(instruction);
}

// Whether only activations read this value. They would hide an error in its last bits.
bool only_feeds_activations(const Program& program, int index) {
  const auto reads_exactly = [&](const Instruction& reader) {
    using enum UnaryOp;
    const bool is_activation =
        reader.kind == Kind::Unary &&
        std::ranges::count(std::array{Tanh, Sigmoid, Silu, Gelu, GeluTanh}, reader.unary) > 0;
    return !is_activation && std::ranges::count(reader.arguments, index) > 0;
  };
  return std::ranges::none_of(program.instructions(), reads_exactly) &&
         std::ranges::count(program.outputs(), index, &ProgramOutput::instruction) == 0;
}

// Whether it is an epilogue whose matrices are all narrow. Subnormal powers of two would then take
// three of their four instructions, and are flushed to zero.
bool flushes_powers(const Program& program) {
  const auto is_narrow = [](const ProgramOutput& output) {
    return !output.is_reduced() && is_floating(output.dtype) && itemsize(output.dtype) <= 2;
  };
  const auto narrow = std::ranges::count_if(program.outputs(), is_narrow);
  const auto reduced = std::ranges::count_if(program.outputs(), &ProgramOutput::is_reduced);
  return narrow > 0 && narrow + reduced == std::ssize(program.outputs()) &&
         std::ranges::count(program.inputs(), InputSource::Accumulator, &ProgramArgument::source) >
             0;
}

std::string expression(const Program& program, int index, bool approximates) {
  const Instruction& instruction = program.instructions()[index];
  if (instruction.kind == Kind::Unary && instruction.unary == UnaryOp::Exp2 &&
      instruction.type == DType::Float32 && flushes_powers(program)) {
    return concat("exp2_approximate(v", instruction.arguments[0], ")");
  }
  if (instruction.kind == Kind::Binary && instruction.binary == BinaryOp::Divide &&
      instruction.type == DType::Float32 &&
      (approximates ||
       (has_only_narrow_outputs(program) && only_feeds_activations(program, index)))) {
    return concat("divide_approximate(v", instruction.arguments[0], ", v", instruction.arguments[1],
                  ")");
  }
  return expression(instruction);
}

template <class Item, class Spell>
std::string join(std::span<const Item> items, const Spell& spell) {
  std::string text;
  for (const Item& item : items) text += concat(text.empty() ? "" : ", ", spell(item));
  return text;
}

}  // namespace

std::string_view type_name(DType dtype) {
  switch (dtype) {
    case DType::Float64:
      return "double";
    case DType::Float32:
      return "float";
    case DType::Float16:
      return "Float16";
    case DType::BFloat16:
      return "BFloat16";
    case DType::Float8E4M3FN:
      return "Float8E4M3";
    case DType::Float8E5M2:
      return "Float8E5M2";
    case DType::Int64:
      return "int64";
    case DType::Int32:
      return "int";
    case DType::Int8:
      return "int8";
    case DType::UInt8:
      return "uint8";
    case DType::Bool:
      break;
  }
  return "Bool";
}

std::string defining_t(DType dtype) {
  return concat("#include \"common/numeric.cuh\"\nusing T = ", type_name(dtype), ";\n");
}

// An integer or a bool shows an error of any size, so it counts as wide.
bool has_only_narrow_outputs(const Program& program) {
  return std::ranges::all_of(program.outputs(), [](const ProgramOutput& output) {
    return is_floating(output.dtype) && itemsize(output.dtype) <= 2;
  });
}

std::string program_source(const Program& program, bool approximates) {
  const std::string inputs = join(program.inputs(), [](const ProgramArgument& input) {
    return input.source == InputSource::Position ? "Position" : type_name(input.dtype);
  });
  const std::string outputs = join(program.outputs(), [](const ProgramOutput& output) {
    return concat("Written<", type_name(output.dtype), ", ", reduced_name(output.axis),
                  ", ReduceOp(", static_cast<int>(output.op), ")>");
  });
  std::string body;
  int index = 0;
  // Not `const`: NVRTC would try to evaluate each use, along every path back to the inputs, and
  // each step of an iteration such as `x + f(x)` doubles those.
  for (const Instruction& instruction : program.instructions()) {
    body += concat("    ", type_name(instruction.type), " v", index, " = ",
                   expression(program, index, approximates), ";\n");
    ++index;
  }
  index = 0;
  for (const ProgramOutput& output : program.outputs()) {
    body += concat("    get<", index++, ">(outputs) = v", output.instruction, ";\n");
  }
  return concat("#include \"common/program.cuh\"\n\n",                                         //
                "struct Program : Signature<List<", inputs, ">, ",                             //
                program.scalars().size(), ", List<", outputs, ">> {\n",                        //
                "  using Ops = ScalarOps<Accuracy::",                                          //
                approximates || has_only_narrow_outputs(program) ? "Half" : "Full", ">;\n\n",  //
                "  static __forceinline__ Outputs run(const Inputs& inputs, ",                 //
                "const uint64* scalars) {\n",                                                  //
                "    Outputs outputs;\n", body, "    return outputs;\n  }\n};\n\n");
}

PackedScalars pack_scalars(const Program& program, std::span<const Scalar> scalars) {
  PackedScalars words;
  const std::span<const ProgramArgument> arguments = program.scalars();
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    words[slot] = bits_as(compute_type(arguments[slot].dtype), scalars[slot]);
  }
  return words;
}

}  // namespace tenfuse::cuda
