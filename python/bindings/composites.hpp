#pragma once

// The elementwise functions that have no row in the op table, by name.

#include <string_view>
#include <vector>

#include "tenfuse/expr.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::python {

struct Composite {
  const char* name;
  size_t arity;
  /// Whether the first operand must be a tensor.
  bool leads_with_tensor;
  Tensor (*on_tensors)(const std::vector<Operand>& operands);
  Expr (*on_exprs)(const std::vector<Expr>& operands);
};

/// Null if there is none of that name.
const Composite* find_composite(std::string_view name);

}  // namespace tenfuse::python
