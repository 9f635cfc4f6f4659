#pragma once

#include <map>

#include "expr/derive.hpp"
#include "tenfuse/expr.hpp"

namespace tenfuse {

/// The derivative of a program's first output by each `wanted` operand that it depends on, as an
/// expression over the program's own operands.
std::map<int, Expr> slopes(const Program& program, Mask wanted);

/// `root` with `replacement` in place of its operand `operand`.
Expr substitute(const Expr& root, int operand, const Expr& replacement);

/// `node` with other arguments.
Expr with_arguments(const detail::ExprNode& node, std::vector<Expr> arguments);

}  // namespace tenfuse
