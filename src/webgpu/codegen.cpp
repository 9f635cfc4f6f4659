#include "webgpu/codegen.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace tenfuse::webgpu {
namespace {

std::string value_name(int instruction) { return concat("v", instruction); }

/// Floats go by their bits: that is exact, and the only way to write NaN or infinity.
std::string constant(const Scalar& value, DType type) {
  const auto [low, high] = scalar_words(value, type);
  if (type == DType::Int64) return concat("Int64(", low, "u, ", high, "u)");
  return concat("decode_", name(type), "(", low, "u) /* ", value, " */");
}

std::string binary(BinaryOp op, const char* type, const std::string& a, const std::string& b) {
  const auto call = [&](std::string_view function, const auto& first, const auto& second) {
    return concat(function, "_", type, "(", first, ", ", second, ")");
  };
  switch (op) {
    case BinaryOp::Add:
    case BinaryOp::Subtract:
    case BinaryOp::Multiply:
    case BinaryOp::Divide:
    case BinaryOp::Pow:
    case BinaryOp::Maximum:
    case BinaryOp::Minimum:
    case BinaryOp::Atan2:
    case BinaryOp::Hypot:
    case BinaryOp::LogAddExp:
    case BinaryOp::Copysign:
    case BinaryOp::NextAfter:
    case BinaryOp::FloorDivide:
    case BinaryOp::Remainder:
    case BinaryOp::BitwiseAnd:
    case BinaryOp::BitwiseOr:
    case BinaryOp::BitwiseXor:
    case BinaryOp::BitwiseLeftShift:
    case BinaryOp::BitwiseRightShift:
      break;
    case BinaryOp::Equal:
    case BinaryOp::Less:
    case BinaryOp::LessEqual:
      return concat("i32(", call(name(op), a, b), ")");
    case BinaryOp::NotEqual:
      // WGSL's != may be false for NaN.
      return concat("i32(!", call("equal", a, b), ")");
    case BinaryOp::Greater:
      return concat("i32(", call("less", b, a), ")");
    case BinaryOp::GreaterEqual:
      return concat("i32(", call("less_equal", b, a), ")");
  }
  return call(name(op), a, b);
}

std::string cast(const std::string& value, const char* from, DType to) {
  if (to == DType::Bool) return concat("i32(!equal_", from, "(", value, ", Value_", from, "()))");
  std::string converted = concat(type_suffix(to), "_from_", from, "(", value, ")");
  if (to == compute_type(to)) return converted;
  return concat("decode_", name(to), "(encode_", name(to), "(", converted, "))");
}

/// Steps through the bits of `dtype`, whose highest is the sign.
std::string next_after(DType dtype, const std::string& a, const std::string& b) {
  const auto bits = [&](const std::string& x) { return concat("encode_", dtype, "(", x, ")"); };
  const std::string next =
      concat("next_bits(", bits(a), ", ", bits(b), ", 1u << ", 8 * itemsize(dtype) - 1, "u)");
  return concat("keep_nan(", a, ", keep_nan(", b, ", decode_", dtype, "(", next, ")))");
}

std::string formula(const Instruction& step, std::span<const Instruction> steps,
                    const std::string& prefix) {
  const char* type = type_suffix(step.type);
  const auto argument = [&](int index) { return value_name(step.arguments[index]); };
  const auto argument_type = [&] { return type_suffix(steps[step.arguments[0]].type); };
  switch (step.kind) {
    case Instruction::Kind::Input:
      return input_name(step.slot);
    case Instruction::Kind::Scalar:
      return concat("decode_", name(step.type), "(args.", prefix, scalar_name(step.slot),
                    step.type == DType::Int64 ? ")" : ".x)");
    case Instruction::Kind::Constant:
      return constant(step.constant, step.type);
    case Instruction::Kind::Unary:
      return concat(name(step.unary), "_", type, "(", argument(0), ")");
    case Instruction::Kind::Binary:
      if (step.binary == BinaryOp::NextAfter)
        return next_after(step.dtype, argument(0), argument(1));
      return binary(step.binary, argument_type(), argument(0), argument(1));
    case Instruction::Kind::Select:
      return concat("select(", argument(2), ", ", argument(1), ", ", argument(0), " != 0)");
    case Instruction::Kind::Cast:
      return cast(argument(0), argument_type(), step.dtype);
    case Instruction::Kind::Random:
      break;
  }
  return concat("random_", type, "(", argument(0), ", ", argument(1), ")");
}

}  // namespace

void require_supported(DType dtype) {
  if (dtype == DType::Float64) {
    fail<DTypeMismatch>("webgpu",
                        "WebGPU has no float64; use float32, converting with astype before the "
                        "tensor is moved to the device");
  }
}

const char* type_suffix(DType dtype) {
  require_supported(dtype);
  if (dtype == DType::Int64) return "i64";
  return is_floating(dtype) ? "f32" : "i32";
}

DType rank_type(DType dtype) { return dtype == DType::Int64 ? dtype : DType::Int32; }

std::string input_name(size_t slot) { return "in" + std::to_string(slot); }
std::string output_name(size_t slot) { return "out" + std::to_string(slot); }
std::string scalar_name(size_t slot) { return "scalar" + std::to_string(slot); }

std::string evaluate_source(const Program& program, const std::string& prefix) {
  std::string text = concat("struct ", prefix, "Results {\n");
  std::string results;
  for (size_t slot = 0; slot < program.outputs().size(); ++slot) {
    const ProgramOutput& output = program.outputs()[slot];
    text += concat("  ", output_name(slot), ": Value_", type_suffix(output.dtype), ",\n");
    results += concat(slot == 0 ? "" : ", ", value_name(output.instruction));
  }
  text += concat("}\n\nfn ", prefix, "evaluate(");
  for (size_t slot = 0; slot < program.inputs().size(); ++slot) {
    text += concat(slot == 0 ? "" : ", ", input_name(slot), ": Value_",
                   type_suffix(program.inputs()[slot].dtype));
  }
  text += concat(") -> ", prefix, "Results {\n");
  const std::span<const Instruction> steps = program.instructions();
  for (int index = 0; index < std::ssize(steps); ++index) {
    text += concat("  let ", value_name(index), " = ", formula(steps[index], steps, prefix), ";\n");
  }
  return concat(text, "  return ", prefix, "Results(", results, ");\n}\n");
}

const char* combining_function(ReduceOp op) {
  switch (op) {
    case ReduceOp::Sum:
      return "add";
    case ReduceOp::Prod:
      return "multiply";
    case ReduceOp::Max:
      return "maximum";
    case ReduceOp::LogSumExp:
      return "logaddexp";
    case ReduceOp::Min:
      break;
  }
  return "minimum";
}

std::string identity_text(const ProgramOutput& output) {
  const DType type = compute_type(output.dtype);
  const Scalar real = identity(output.op);
  int64_t element = 0;
  real.store(&element, type);
  const auto [low, high] = scalar_words(Scalar::load(&element, type), type);
  if (type == DType::Int64) return concat("Int64(", low, "u, ", high, "u)");
  return concat(type == DType::Int32 ? "bitcast<i32>(" : "from_bits(", low, "u)");
}

bool needs_more_ops(const Program& program) {
  if (std::ranges::count(program.outputs(), ReduceOp::LogSumExp, &ProgramOutput::op) > 0)
    return true;
  return std::ranges::any_of(program.instructions(), [](const Instruction& step) {
    return (step.kind == Instruction::Kind::Unary && step.unary >= UnaryOp::Expm1) ||
           (step.kind == Instruction::Kind::Binary && step.binary >= BinaryOp::Atan2);
  });
}

std::string identity_source(DType accumulator) {
  const char* type = type_suffix(accumulator);
  return concat("struct Results { ", output_name(0), ": Value_", type, " }\n",
                "fn evaluate(accumulator: Value_", type,
                ") -> Results { return Results(accumulator); }\n");
}

std::array<uint32_t, 2> scalar_words(const Scalar& value, DType type) {
  std::array<uint32_t, 2> words{};
  value.store(words.data(), type);
  return words;
}

void append_scalars(const Program& program, std::span<const Scalar> scalars,
                    std::vector<uint32_t>& words) {
  for (size_t slot = 0; slot < scalars.size(); ++slot) {
    const DType type = compute_type(program.scalars()[slot].dtype);
    for (const uint32_t word : scalar_words(scalars[slot], type)) words.push_back(word);
  }
}

}  // namespace tenfuse::webgpu
