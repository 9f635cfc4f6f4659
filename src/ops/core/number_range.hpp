#pragma once

// A number that is to become an element: a float may round, but an integer must not wrap.

#include <optional>
#include <span>

#include "tenfuse/scalar.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

class Formula;

/// Whether an element of `dtype` keeps the whole part of `number`.
bool holds(DType dtype, const Scalar& number);

/// For a number that is to fill a tensor. Throws InvalidArgument.
void check_in_range(const char* op, const Scalar& number, DType dtype);

/// The same for each number among `operands` that `formula` can select, as `where`, `clip`,
/// `maximum` and `minimum` do. The arguments are those of `program_for`.
void check_numbers(const char* op, const Formula& formula, std::span<const Operand> operands,
                   std::optional<DType> accumulator = {});

}  // namespace tenfuse
