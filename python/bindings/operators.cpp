#include "bindings.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/matmul.hpp"

namespace tenfuse::python {
namespace {

using Result = nb::typed<nb::object, Tensor>;

enum class Form : uint8_t { Plain, Reflected, InPlace };

/// What stands on the other side of an operator, if it is a tensor, a number or a NumPy array. An
/// array goes to the device of `x`.
std::optional<Operand> partner(const char* op, const Tensor& x, nb::handle other) {
  if (const Tensor* tensor = tensor_in(other)) return *tensor;
  if (const auto number = number_in(op, other)) return *number;
  if (!is_numpy_array(other)) return std::nullopt;
  return without_gil(
      [array = convert<Tensor>(op, other), device = x.device()] { return array.to(device); });
}

Result apply(BinaryOp op, Form form, nb::handle self, nb::handle other) {
  const char* op_name = name(op).data();
  Tensor* handle = tensor_in(self);
  if (handle == nullptr) return nb::not_implemented();
  Tensor x = *handle;
  const auto y = partner(op_name, x, other);
  if (!y) return nb::not_implemented();
  Tensor result = without_gil([&] {
    if (form == Form::InPlace) return binary_in_place(op, x, *y);
    return form == Form::Plain ? binary(op, x, *y) : binary(op, *y, x);
  });
  if (form != Form::InPlace) return nb::cast(std::move(result));
  // The handle may have been rebound. Other threads read it, so it changes only under the GIL.
  *handle = std::move(result);
  return nb::borrow(self);
}

Result multiply_matrices(Form form, nb::handle self, nb::handle other) {
  const auto x = convert<Tensor>("matmul", self);
  const auto y = partner("matmul", x, other);
  if (!y || !y->is_tensor()) return nb::not_implemented();
  return nb::cast(without_gil(
      [&] { return form == Form::Plain ? matmul(x, y->tensor()) : matmul(y->tensor(), x); }));
}

}  // namespace

void bind_operators(nb::class_<Tensor>& tensor) {
  const auto bind = [&](const std::string& method, BinaryOp op, Form form) {
    tensor.def(
        method.c_str(),
        [op, form](nb::handle self, Given<Operand> other) {
          return apply(op, form, self, other.object);
        },
        nb::is_operator());
  };
  for (const auto& [stem, op] : {std::pair<std::string, BinaryOp>{"add", BinaryOp::Add},
                                 {"sub", BinaryOp::Subtract},
                                 {"mul", BinaryOp::Multiply},
                                 {"truediv", BinaryOp::Divide},
                                 {"pow", BinaryOp::Pow},
                                 {"floordiv", BinaryOp::FloorDivide},
                                 {"mod", BinaryOp::Remainder},
                                 {"and", BinaryOp::BitwiseAnd},
                                 {"or", BinaryOp::BitwiseOr},
                                 {"xor", BinaryOp::BitwiseXor},
                                 {"lshift", BinaryOp::BitwiseLeftShift},
                                 {"rshift", BinaryOp::BitwiseRightShift}}) {
    bind("__" + stem + "__", op, Form::Plain);
    bind("__r" + stem + "__", op, Form::Reflected);
    bind("__i" + stem + "__", op, Form::InPlace);
  }
  bind("__eq__", BinaryOp::Equal, Form::Plain);
  bind("__ne__", BinaryOp::NotEqual, Form::Plain);
  bind("__lt__", BinaryOp::Less, Form::Plain);
  bind("__le__", BinaryOp::LessEqual, Form::Plain);
  bind("__gt__", BinaryOp::Greater, Form::Plain);
  bind("__ge__", BinaryOp::GreaterEqual, Form::Plain);

  for (const Form form : {Form::Plain, Form::Reflected}) {
    tensor.def(
        form == Form::Plain ? "__matmul__" : "__rmatmul__",
        [form](nb::handle self, Given<Tensor> other) {
          return multiply_matrices(form, self, other.object);
        },
        nb::is_operator());
  }
  define(tensor, "__neg__", &negative<Tensor>);
  define(tensor, "__abs__", &abs<Tensor>);
  define(tensor, "__invert__", &bitwise_invert<Tensor>);
  tensor.def("__pos__", [](const Tensor& x) { return x; });
  // `==` is elementwise, so a tensor hashes by identity, as PyTorch's does.
  tensor.def("__hash__", [](nb::handle self) { return reinterpret_cast<uintptr_t>(self.ptr()); });
}

}  // namespace tenfuse::python
