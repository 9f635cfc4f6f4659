#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "tenfuse/program.hpp"

namespace tenfuse::cuda {

/// The type in common/numeric.cuh that `dtype` is stored as: "float", "BFloat16", "int64", ...
std::string_view type_name(DType dtype);

/// The first lines of a source, which define `T` as that type.
std::string defining_t(DType dtype);

/// Includes common/program.cuh, and defines `struct Program`, as that file describes. With
/// `approximates` it has the cheaper activations and division whatever its outputs are, for a
/// kernel that goes on to round what it makes of them to half precision.
std::string program_source(const Program& program, bool approximates = false);

/// A program's run-time numbers as a kernel takes them (`Program::Scalars`): a word each, holding
/// the bits of the type that it is converted to.
using PackedScalars = std::array<uint64_t, kMaxScalars>;

/// Only the words that `program` reads are set.
PackedScalars pack_scalars(const Program& program, std::span<const Scalar> scalars);

/// Whether every output is of half precision or FP8, so that the cheaper activations serve.
bool has_only_narrow_outputs(const Program& program);

}  // namespace tenfuse::cuda
