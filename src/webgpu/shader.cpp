#include "webgpu/shader.hpp"

#include <algorithm>

#include "backend/embedded_file.hpp"
#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "webgpu/blocks.hpp"
#include "webgpu/codegen.hpp"

namespace tenfuse::webgpu {

std::span<const EmbeddedFile> embedded_files();

namespace {

// No adapter asks for more.
constexpr int64_t kBindingAlignment = 256;
// The largest element of a binding's array.
constexpr int64_t kVectorBytes = 16;

std::string_view kernel_file(std::string_view file) {
  for (const EmbeddedFile& each : embedded_files()) {
    if (each.name == file) return each.text;
  }
  fail<InvalidArgument>("webgpu", "no kernel file is named ", file);
}

/// A Place holds its axes in fours.
int64_t axis_groups(const Launch& launch) { return ceil_div(launch.grid.size(), 4); }

bool is_same_view(const Operand& a, const Operand& b) {
  return a.view.byte_offset == b.view.byte_offset && a.view.dtype == b.view.dtype &&
         a.view.shape == b.view.shape && a.view.strides == b.view.strides && a.packed == b.packed;
}

const char* flag(bool value) { return value ? "1" : "0"; }

Scope named(const std::string& name) { return {.words = {{"name", name}}}; }

/// The element type of the operand's binding.
std::string word_type(const Operand& operand) {
  const int64_t bytes = itemsize(operand.view.dtype);
  if (operand.role == Role::Blocks) return "u32";
  if (operand.packed) return concat("Packed_", bytes);
  if (bytes == 8) return "Int64";
  const bool is_atomic = operand.role == Role::Atomic || (bytes < 4 && operand.role == Role::Write);
  return is_atomic ? "atomic<u32>" : "u32";
}

void add_operands(const Launch& launch, const std::vector<Access>& access, Scope& scope) {
  for (size_t index = 0; index < launch.operands.size(); ++index) {
    const Operand& operand = launch.operands[index];
    const Operand& owner = launch.operands[access[index].owner];
    scope.lists["placements"].push_back(named(operand.name));
    if (operand.role == Role::Position) {
      scope.lists["placements"].push_back(named(operand.name + "_high"));
      continue;
    }
    if (access[index].binds) {
      std::vector<Scope>& bindings = scope.lists["bindings"];
      bindings.push_back({.words = {{"name", operand.name},
                                    {"binding", std::to_string(bindings.size() + 1)},
                                    {"access", access[index].writable ? "read_write" : "read"},
                                    {"word", word_type(operand)}}});
    }
    if (operand.role == Role::Atomic || operand.role == Role::Blocks) continue;
    const DType dtype = operand.view.dtype;
    scope.lists["tensors"].push_back({.words = {{"name", operand.name},
                                                {"owner", owner.name},
                                                {"dtype", std::string(name(dtype))},
                                                {"type", type_suffix(dtype)},
                                                {"bytes", std::to_string(itemsize(dtype))},
                                                {"narrow", flag(itemsize(dtype) < 4)},
                                                {"packed", flag(operand.packed)},
                                                {"written", flag(owner.role == Role::Write)}}});
  }
}

void add_output(size_t slot, const ProgramOutput& output, bool is_running, Scope& scope) {
  scope.lists[is_running ? "sums" : "outputs"].push_back(
      {.words = {{"name", output_name(slot)},
                 {"type", type_suffix(output.dtype)},
                 {"combine", combining_function(output.op)},
                 {"identity", identity_text(output)}}});
}

/// An input that is no operand of the launch is the accumulator that `apply` is given.
void add_input(const Launch& launch, const std::string& prefix, size_t slot, Scope& scope) {
  const auto operand =
      std::ranges::find(launch.operands, prefix + input_name(slot), &Operand::name);
  const bool is_given = operand == launch.operands.end();
  scope.lists[prefix + "inputs"].push_back(
      {.words = {{"name", prefix + input_name(slot)},
                 {"given", flag(is_given)},
                 {"position", flag(!is_given && operand->role == Role::Position)}}});
}

void add_arguments(const Launch& launch, const std::string& prefix, const Program& program,
                   Scope& scope) {
  for (size_t slot = 0; slot < program.inputs().size(); ++slot) {
    add_input(launch, prefix, slot, scope);
  }
  for (size_t slot = 0; slot < program.scalars().size(); ++slot) {
    scope.lists["scalars"].push_back(named(prefix + scalar_name(slot)));
  }
}

void add_program(const Launch& launch, const Program& program, Scope& scope) {
  add_arguments(launch, "", program, scope);
  for (size_t slot = 0; slot < program.outputs().size(); ++slot) {
    add_output(slot, program.outputs()[slot], program.outputs()[slot].axis == launch.running_sum,
               scope);
  }
}

/// Adds what `program.wgsl` needs to `scope`, and returns the `evaluate` that it calls.
std::string add_evaluate(const Launch& launch, DType accumulator, Scope& scope) {
  scope.words["accumulator"] = type_suffix(accumulator);
  if (!launch.program) {
    add_input(launch, "", 0, scope);
    add_output(0, {.dtype = accumulator}, false, scope);
    return identity_source(accumulator);
  }
  add_program(launch, *launch.program, scope);
  return evaluate_source(*launch.program);
}

template <class T>
void append_bytes(std::string& key, T value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

}  // namespace

std::vector<Access> plan_access(const Launch& launch) {
  const std::vector<Operand>& operands = launch.operands;
  std::vector<Access> plan(operands.size());
  for (size_t index = 0; index < operands.size(); ++index) {
    const Operand& operand = operands[index];
    Access& access = plan[index];
    access = {.owner = static_cast<uint8_t>(index),
              .binds = operand.role != Role::Position,
              .writable = operand.role == Role::Write || operand.role == Role::Atomic};
    if (operand.role != Role::Read && operand.role != Role::Blocks) continue;
    for (size_t other = 0; other < operands.size(); ++other) {
      const Operand& output = operands[other];
      if (output.role != Role::Write) continue;
      if (buffer_of(output) != buffer_of(operand)) continue;
      access.writable = true;
      if (is_same_view(operand, output)) access = {.owner = static_cast<uint8_t>(other)};
    }
  }
  return plan;
}

std::string shader_key(const Launch& launch, const std::vector<Access>& access) {
  std::string key;
  key.reserve(256);
  const auto append_text = [&](const char* text) { (key += text != nullptr ? text : "") += ' '; };
  for (const char* file : launch.files) append_text(file);
  append_bytes(key, launch.program ? launch.program->id() : -1);
  for (const Function& function : launch.functions) append_bytes(key, function.program.id());
  append_bytes(key, launch.running_sum);
  append_bytes(key, launch.accumulator.value_or(DType::Bool));
  append_bytes(key, static_cast<uint8_t>(axis_groups(launch)));
  for (const Setting& setting : launch.settings) {
    append_bytes(key, static_cast<int32_t>(setting.number));
    append_text(setting.text);
  }
  for (size_t index = 0; index < access.size(); ++index) {
    append_bytes(key, launch.operands[index].view.dtype);
    append_bytes(key, launch.operands[index].packed);
    append_bytes(key, access[index]);
    const Blocks* blocks = blocks_of(launch.operands[index].view);
    append_bytes(key,
                 static_cast<int8_t>(blocks != nullptr ? static_cast<int>(blocks->format) : -1));
  }
  return key;
}

std::string shader_source(const Launch& launch, const std::vector<Access>& access) {
  Scope scope{.words = {{"axis_groups", std::to_string(axis_groups(launch))}}};
  for (const Setting& setting : launch.settings) {
    scope.words[setting.name] =
        setting.text != nullptr ? setting.text : std::to_string(setting.number);
  }
  for (const Argument& argument : launch.arguments) {
    scope.lists["numbers"].push_back(named(argument.name));
  }
  add_operands(launch, access, scope);

  std::vector<const char*> files = {"operands.wgsl"};
  std::string source;
  if (launch.accumulator) {
    source = add_evaluate(launch, *launch.accumulator, scope);
    files.push_back("program.wgsl");
  }
  bool has_more_ops = launch.program && needs_more_ops(*launch.program);
  for (const Function& function : launch.functions) {
    add_arguments(launch, function.prefix, function.program, scope);
    source += evaluate_source(function.program, function.prefix);
    has_more_ops = has_more_ops || needs_more_ops(function.program);
  }
  for (const Operand& operand : launch.operands) {
    if (operand.role == Role::Blocks) source += block_loads(operand, kernel_file("blocks.wgsl"));
  }
  files.insert(files.end(), launch.files.begin(), launch.files.end());
  return source + expand_files(std::move(files), has_more_ops, scope);
}

std::string expand_files(std::vector<const char*> files, bool has_more_ops, const Scope& scope) {
  if (has_more_ops) files.insert(files.begin(), {"elementary_ops.wgsl", "discrete_ops.wgsl"});
  files.insert(files.begin(), {"numbers.wgsl", "dtypes.wgsl", "scalar_ops.wgsl"});
  std::string source;
  for (const char* file : files) {
    if (file != nullptr) source += expand(kernel_file(file), scope);
  }
  return source;
}

void* buffer_of(const Operand& operand) {
  const View& view = operand.view;
  return (operand.role == Role::Blocks ? *blocks_of(view)->storage : *view.storage).handle();
}

Window window_of(const View& view) {
  if (blocks_of(view) != nullptr) return window_of(bytes_of_blocks(view));
  int64_t first = view.byte_offset;
  int64_t last = view.byte_offset;
  for (int64_t axis = 0; axis < view.shape.size(); ++axis) {
    const int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * itemsize(view.dtype);
    (reach < 0 ? first : last) += reach;
  }
  const int64_t start = first / kBindingAlignment * kBindingAlignment;
  return {start, round_up(last + itemsize(view.dtype), kVectorBytes) - start};
}

std::vector<uint32_t> argument_words(const Launch& launch) {
  std::vector<uint32_t> words;
  words.reserve(128);
  const auto push = [&](int64_t value) { words.push_back(static_cast<uint32_t>(value)); };
  const int64_t axes = 4 * axis_groups(launch);
  const auto push_place = [&](const Shape& values, int64_t absent, int shift) {
    for (int64_t axis = 0; axis < axes; ++axis) {
      push(axis < values.size() ? values[-1 - axis] >> shift : absent);
    }
  };
  const auto push_placement = [&](const Strides& strides, int64_t offset, int shift) {
    push_place(strides, 0, shift);
    push(offset >> shift);
    words.resize(words.size() + 3);
  };

  push_place(launch.grid, 1, 0);
  for (const Operand& operand : launch.operands) {
    const View& view = operand.view;
    if (operand.role == Role::Position) {
      const int64_t offset = view.byte_offset / itemsize(view.dtype);
      for (const int shift : {0, 32}) push_placement(view.strides, offset, shift);
    } else if (operand.role == Role::Blocks) {
      push_placement(view.strides, weights_skipped(view), 0);
      words.end()[-3] = bytes_of_blocks(view).byte_offset - window_of(view).start;
    } else {
      const int64_t bytes = view.byte_offset - window_of(view).start;
      push_placement(view.strides, bytes / itemsize(view.dtype), 0);
    }
  }
  if (launch.program) append_scalars(*launch.program, launch.scalars, words);
  for (const Function& each : launch.functions) append_scalars(each.program, each.scalars, words);
  for (const Argument& argument : launch.arguments) push(argument.value);
  push(launch.workgroups);
  return words;
}

}  // namespace tenfuse::webgpu
