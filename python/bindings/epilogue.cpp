// Turns a function that Python has traced (see `_expr.py`) into an Epilogue.

#include <algorithm>
#include <charconv>

#include "bindings.hpp"
#include "composites.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/fused.hpp"

namespace tenfuse::python {
namespace {

[[noreturn]] void malformed() { throw InvalidArgument("Epilogue: the traced text is malformed"); }

/// Removes and returns the text up to the next `separator`.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), first.size() + 1));
  return first;
}

/// Reads steps such as "add 0 1", each of which defines the next value from earlier ones.
class Reader {
 public:
  explicit Reader(std::vector<Scalar> numbers) : numbers_(std::move(numbers)) {}

  Epilogue read(std::string_view text) {
    while (!text.empty()) {
      words_ = take(text, ';');
      const std::string_view op = take(words_, ' ');
      if (op != "return") {
        values_.push_back(step(op));
        continue;
      }
      std::vector<Expr> results;
      while (!words_.empty()) results.push_back(pick(values_));
      return {arity_, results};
    }
    malformed();
  }

 private:
  template <class T>
  T pick(const std::vector<T>& list) {
    const std::string_view word = take(words_, ' ');
    size_t index = list.size();
    std::from_chars(word.data(), word.data() + word.size(), index);
    if (index >= list.size()) malformed();
    return list[index];
  }

  Expr step(std::string_view op) {
    if (op == "operand") return Expr::operand(arity_++);
    if (op == "number") return pick(numbers_);
    const Expr first = pick(values_);
    if (op == "astype") return first.astype(parse_dtype(words_));
    for (const UnaryOp each : all<UnaryOp>()) {
      if (name(each) == op) return unary(each, first);
    }
    if (const Composite* composite = find_composite(op)) {
      std::vector<Expr> arguments = {first};
      while (arguments.size() < composite->arity) arguments.push_back(pick(values_));
      return composite->on_exprs(arguments);
    }
    const Expr second = pick(values_);
    for (const BinaryOp each : all<BinaryOp>()) {
      if (name(each) == op) return binary(each, first, second);
    }
    if (op == "random_uniform") return random_uniform(first, second, parse_dtype(words_));
    malformed();
  }

  std::vector<Scalar> numbers_;
  std::vector<Expr> values_;
  std::string_view words_;
  int arity_ = 0;
};

}  // namespace

void bind_epilogue(nb::module_& module) {
  using Operands = Given<std::vector<Operand>>;
  nb::class_<Epilogue>(module, "_Epilogue")
      .def("__init__",
           [](Epilogue* self, std::string_view text, Given<std::vector<Scalar>> numbers) {
             new (self) Epilogue(Reader(numbers.as("Epilogue")).read(text));
           })
      .def("matmul",
           [](const Epilogue& self, Given<Tensor> a, Given<Tensor> b, Operands operands) {
             const char* op = "fused_matmul";
             return without_gil([&self, a = a.as(op), b = b.as(op), list = operands.as(op)] {
               return self.matmul(a, b, list);
             });
           })
      .def("map",
           [](const Epilogue& self, Operands operands) {
             return without_gil([&, list = operands.as("fused_map")] { return self.map(list); });
           })
      .def("source",
           [](const Epilogue& self, Given<Device> device) {
             return without_gil([&, device = device.as("source")] { return self.source(device); });
           })
      .def("__str__", [](const Epilogue& self) { return to_string(self); });
  module.attr("MAX_EXPR_NODES") = kMaxExprNodes;
  module.attr("MAX_FUSED_OPERANDS") = kMaxFusedOperands;
  module.attr("MAX_FUSED_RESULTS") = kMaxFusedResults;
}

}  // namespace tenfuse::python
