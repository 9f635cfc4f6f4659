#pragma once

#include <array>

#include "tenfuse/expr.hpp"

namespace tenfuse {

/// The dtypes that an op takes.
enum class Domain : uint8_t {
  Floats,    ///< An integer or a bool becomes float32.
  Tests,     ///< As Floats, but the result is a bool.
  Rounding,  ///< Any, and only a float changes.
  Any,
  Numbers,  ///< All but bool.
  Bits,     ///< Integers and bool.
  Integers,
};

/// About how many instructions a GPU takes for an op in float32, where a transcendental one counts
/// for three. The kernel selectors go by it.
struct Cost {
  constexpr Cost(int both) : Cost(both, both) {}
  constexpr Cost(int full, int half) : full(full), half(half) {}

  int full;
  /// Where only half precision is stored, and an approximation serves.
  int half;
};

// A gradient rule gets the result's gradient `g`, the arguments, and the result `y`. Backward keeps
// only what the rule reads, so one that reads `y` alone saves nothing extra.

struct UnaryRow {
  UnaryOp op;
  const char* name;
  Cost cost;
  double (*eval)(double x);
  /// Null where the result is never a float.
  Expr (*gradient)(const Expr& g, const Expr& x, const Expr& y);
  Domain domain = Domain::Floats;
};

struct BinaryRow {
  BinaryOp op;
  const char* name;
  /// Null for an op that prints as a call.
  const char* symbol;
  Cost cost;
  double (*eval)(double a, double b);
  /// Null where the result is never a float.
  std::array<Expr, 2> (*gradient)(const Expr& g, const Expr& a, const Expr& b,
                                  const Expr& y) = nullptr;
  Domain domain = Domain::Any;
};

const UnaryRow& row_of(UnaryOp op);
const BinaryRow& row_of(BinaryOp op);

/// The gradient of `activate(activation, x)`. It reads only `y` if `gradient_reads_result`, and
/// only `x` otherwise.
Expr activation_gradient(Activation activation, const Expr& g, const Expr& x, const Expr& y);
bool gradient_reads_result(Activation activation);

}  // namespace tenfuse
