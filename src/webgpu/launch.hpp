#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tenfuse/descriptors.hpp"

namespace tenfuse::webgpu {

enum class Role : uint8_t {
  Read,
  Write,
  /// Read, from a storage that stands for quantized blocks.
  Blocks,
  /// Words that the kernel itself reaches, as `<name>_memory`.
  Atomic,
  /// Strides with no memory.
  Position,
};

/// A tensor, under the name by which a kernel knows it (see operands.wgsl).
struct Operand {
  std::string name;
  View view;
  Role role = Role::Read;
  /// Whether the kernel only touches runs of four aligned neighbours.
  bool packed = false;
};

/// A word of a kernel's template: a number, or text that lives as long as the process.
struct Setting {
  const char* name;
  int64_t number = 0;
  const char* text = nullptr;
};

/// A run-time argument, `args.<name>`. Its low 32 bits are passed.
struct Argument {
  const char* name;
  int64_t value;
};

/// A program that a kernel calls for itself, as `<prefix>evaluate`. The names of its tensors, and
/// the template's list `<prefix>inputs`, have the prefix too.
struct Function {
  std::string prefix;
  Program program;
  std::span<const Scalar> scalars;
};

/// One run of a kernel. Its code depends on the files, the program, the settings and the operands'
/// dtypes and packing. The files fix which settings and arguments there are, and their order.
struct Launch {
  /// Names in kernels/, as literals. All but the first are optional.
  std::array<const char*, 4> files{};
  /// Without a program, `apply` copies the accumulator, of this type, to "out0". Without either
  /// there is no `apply`.
  std::optional<DType> accumulator{};
  std::optional<Program> program{};
  std::span<const Scalar> scalars{};
  /// The kind of sum that `apply` adds to. It stores each term of the other kind.
  ReduceAxis running_sum = ReduceAxis::Rows;
  std::vector<Function> functions{};
  std::vector<Setting> settings{};
  std::vector<Argument> arguments{};
  std::vector<Operand> operands{};
  /// What `unravel` walks. The operands have its rank, or less.
  Shape grid{};
  int64_t workgroups = 0;
  /// Those of them that would make it run too long. It is cut until there are none.
  int64_t surplus_workgroups = 0;
  /// See `Dispatch::work`.
  int64_t work = 0;

  /// Gives each place of `grid` a thread of its own, for per_place.wgsl.
  void one_thread_per_place();
  /// Sets the words `width` and `wide`.
  void set_width(int width);
};

/// A part of an iteration space.
struct Box {
  Shape origin;
  Shape shape;

  /// The part on some of the axes, in the order given.
  Box on_axes(std::initializer_list<int64_t> axes) const;
  /// The same part, with `axis` counted in whole chunks.
  Box in_chunks(int64_t axis, int64_t chunk) const;
};

/// The part of `view` that `box` covers.
View slice(const View& view, const Box& box);

/// Whether `view` is made of runs of four aligned neighbours along `axis`.
bool is_packed(const View& view, int64_t axis);

/// Below this many elements a launch's cost is its overhead, so the simplest kernel serves, and no
/// vector variant is compiled.
inline constexpr int64_t kFewElements = 16384;

}  // namespace tenfuse::webgpu
