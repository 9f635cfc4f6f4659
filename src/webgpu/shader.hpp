#pragma once

// The two sides of a kernel's interface: its source, and the arguments that it is given.

#include <string>
#include <vector>

#include "webgpu/launch.hpp"
#include "webgpu/text_template.hpp"

namespace tenfuse::webgpu {

/// How an operand reaches memory.
struct Access {
  /// The operand whose binding it uses: itself, or an output that is the very same view.
  uint8_t owner = 0;
  /// Whether it has a binding of its own.
  bool binds = false;
  /// WebGPU forbids a read-only binding of a buffer that the same kernel writes.
  bool writable = false;
};

std::vector<Access> plan_access(const Launch& launch);

/// Equal for two launches exactly when their sources are.
std::string shader_key(const Launch& launch, const std::vector<Access>& access);
std::string shader_source(const Launch& launch, const std::vector<Access>& access);
/// The dtypes and the scalar ops, and then those of `files` that are not null.
std::string expand_files(std::vector<const char*> files, bool has_more_ops, const Scope& scope);

/// The bytes of a buffer that an operand is bound to.
struct Window {
  int64_t start = 0;
  int64_t bytes = 0;
};

/// The handle of the memory behind it. Throws DTypeMismatch for blocks in another role.
void* buffer_of(const Operand& operand);
Window window_of(const View& view);

/// The contents of `struct Arguments` in operands.wgsl.
std::vector<uint32_t> argument_words(const Launch& launch);

}  // namespace tenfuse::webgpu
