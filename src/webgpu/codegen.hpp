#pragma once

#include <string>
#include <vector>

#include "tenfuse/program.hpp"

namespace tenfuse::webgpu {

/// Throws DTypeMismatch for float64.
void require_supported(DType dtype);
/// "f32", "i32" or "i64": the suffix of the WGSL functions on `compute_type(dtype)`. Throws as
/// `require_supported` does.
const char* type_suffix(DType dtype);
/// What `rank_of_*` in numbers.wgsl makes of a value of `dtype`.
DType rank_type(DType dtype);

/// The WGSL function, less its type's suffix, that combines two terms of a reduction.
const char* combining_function(ReduceOp op);
/// What a reduced output starts from, in WGSL.
std::string identity_text(const ProgramOutput& output);

/// The names that generated code gives to a program's tensors and numbers.
std::string input_name(size_t slot);
std::string output_name(size_t slot);
std::string scalar_name(size_t slot);

/// `struct Results`, and `fn evaluate(inputs...) -> Results` for one element. Those two names, and
/// its numbers' in `args`, start with `prefix`.
std::string evaluate_source(const Program& program, const std::string& prefix = "");
/// The same for a bare GEMM, whose one result is its accumulator.
std::string identity_source(DType accumulator);
/// Whether `evaluate` calls into elementary_ops.wgsl or discrete_ops.wgsl. Other shaders are spared
/// the time that it takes to parse them.
bool needs_more_ops(const Program& program);

/// The words in which `value` reaches a kernel as a `type`, low one first.
std::array<uint32_t, 2> scalar_words(const Scalar& value, DType type);
/// Appends two such words for each of a program's numbers.
void append_scalars(const Program& program, std::span<const Scalar> scalars,
                    std::vector<uint32_t>& words);

}  // namespace tenfuse::webgpu
