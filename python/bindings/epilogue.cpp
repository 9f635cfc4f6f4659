// Turns a function that Python has traced (see `_expr.py`) into expressions.

#include "epilogue.hpp"

#include <algorithm>
#include <charconv>

#include "bindings.hpp"
#include "composites.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/attention.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/fused.hpp"

namespace tenfuse::python {
namespace {

[[noreturn]] void malformed() { throw InvalidArgument("Epilogue: the traced text is malformed"); }

/// Removes and returns the text up to the next `separator`.
std::string_view take_word(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), first.size() + 1));
  return first;
}

/// Reads steps such as "add 0 1", each of which defines the next value from earlier ones.
class Reader {
 public:
  explicit Reader(const Traced& traced, std::span<const Expr> parameters = {})
      : traced_(traced), parameters_(parameters) {}

  int arity() const { return arity_; }

  std::vector<Expr> read() {
    std::string_view text = traced_.text;
    while (!text.empty()) {
      words_ = take_word(text, ';');
      const std::string_view op = take_word(words_, ' ');
      if (op != "return") {
        values_.push_back(step(op));
        continue;
      }
      std::vector<Expr> results;
      while (!words_.empty()) results.push_back(pick(values_));
      return results;
    }
    malformed();
  }

 private:
  template <class T>
  T pick(const std::vector<T>& list) {
    const std::string_view word = take_word(words_, ' ');
    size_t index = list.size();
    std::from_chars(word.data(), word.data() + word.size(), index);
    if (index >= list.size()) malformed();
    return list[index];
  }

  Expr step(std::string_view op) {
    if (op == "operand") {
      const int index = arity_++;
      return index < std::ssize(parameters_) ? parameters_[index] : Expr::operand(index);
    }
    if (op == "number") return pick(traced_.numbers);
    if (op == "at") {
      const Tensor tensor = pick(traced_.tensors);
      std::vector<Expr> indices;
      while (!words_.empty()) indices.push_back(pick(values_));
      return at(tensor, indices);
    }
    const Expr first = pick(values_);
    if (op == "astype") return first.astype(parse_dtype(words_));
    if (op == "detach") return first.detach();
    for (const UnaryOp each : all<UnaryOp>()) {
      if (name(each) == op) return unary(each, first);
    }
    for (const ReduceOp each : all<ReduceOp>()) {
      if (name(each) != op) continue;
      const int axis = take_word(words_, ' ') == "-1" ? -1 : -2;
      return reduce(each, first, axis, words_ == "keepdims");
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

  const Traced& traced_;
  std::span<const Expr> parameters_;
  std::vector<Expr> values_;
  std::string_view words_;
  int arity_ = 0;
};

}  // namespace

Expr Traced::operator()(std::span<const Expr> parameters) const {
  const std::vector<Expr> results = Reader(*this, parameters).read();
  if (results.size() != 1) malformed();
  return results[0];
}

void bind_epilogue(nb::module_& module) {
  using Operands = Given<std::vector<Operand>>;
  nb::class_<Epilogue>(module, "_Epilogue")
      .def("__init__",
           [](Epilogue* self, std::string_view text, Given<std::vector<Scalar>> numbers) {
             const Traced traced = {std::string(text), numbers.as("Epilogue")};
             Reader reader(traced);
             const std::vector<Expr> results = reader.read();
             new (self) Epilogue(reader.arity(), results);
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
