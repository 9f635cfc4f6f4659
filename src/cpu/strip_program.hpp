#pragma once

#include "cpu/interpreter.hpp"

namespace tenfuse::cpu {

/// A program of float32 arithmetic, as steps for `strip_kernel`.
struct StripProgram;

/// Null unless the map has such a program, with dense or constant rows, and gains by it.
const StripProgram* strip_program_for(const MapDesc& desc, const BoundProgram& bound);

/// A row's sum is taken in float32 within runs of this many columns.
inline constexpr int64_t kSummedColumns = 1024;

/// The region's columns are whole strips.
void run_strips(const StripProgram& program, const BoundProgram& bound, int64_t plane,
                const Region& region);

}  // namespace tenfuse::cpu
