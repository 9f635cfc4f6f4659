// `x[key]`, and the rest of the sequence protocol.

#include <algorithm>

#include "bindings.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/subscript.hpp"

namespace tenfuse::python {
namespace {

constexpr const char* kIndexOp = "index";

bool is_list(nb::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr()) || PyRange_Check(object.ptr());
}

int64_t integer_in(nb::handle entry) {
  if (!PyIndex_Check(entry.ptr()))
    wrong_type(kIndexOp, "an integer, a slice, None, ..., or an array of integers or bools", entry);
  // Clamps, so that a huge integer is out of range like any other.
  const Py_ssize_t value = PyNumber_AsSsize_t(entry.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

Subscript entry_in(nb::handle entry) {
  if (PyLong_CheckExact(entry.ptr())) return integer_in(entry);
  if (entry.is_none()) return NewAxis{};
  if (entry.ptr() == Py_Ellipsis) return Ellipsis{};
  if (PySlice_Check(entry.ptr())) {
    Py_ssize_t start = 0;
    Py_ssize_t stop = 0;
    Py_ssize_t step = 0;
    if (PySlice_Unpack(entry.ptr(), &start, &stop, &step) != 0) throw nb::python_error();
    return Slice{start, stop, step};
  }
  if (tensor_in(entry) != nullptr || is_list(entry) || is_numpy_array(entry)) {
    const Tensor* given = tensor_in(entry);
    const Tensor array =
        given != nullptr
            ? *given
            : nb::cast<Tensor>(package_attribute("_interchange", "index_array")(entry));
    if (array.ndim() > 0 || !is_integer(array.dtype())) return array;
  } else if (const auto number = number_in(kIndexOp, entry);
             number && number->dtype() == DType::Bool) {
    return full({}, *number);
  }
  return integer_in(entry);
}

std::vector<Subscript> key_in(nb::handle key) {
  if (!PyTuple_Check(key.ptr())) return {entry_in(key)};
  std::vector<Subscript> entries;
  entries.reserve(nb::len(key));
  for (nb::handle entry : nb::borrow<nb::tuple>(key)) entries.push_back(entry_in(entry));
  return entries;
}

/// Whether `key` is, or holds, a value of a function that is being traced.
bool is_traced(nb::handle key) {
  const auto is_expr = [](nb::handle entry) {
    return std::string_view(Py_TYPE(entry.ptr())->tp_name) == "Expr";
  };
  if (!PyTuple_Check(key.ptr())) return is_expr(key);
  return std::ranges::any_of(
      std::span(&PyTuple_GET_ITEM(key.ptr(), 0), PyTuple_GET_SIZE(key.ptr())), is_expr);
}

Tensor read_entries(Tensor x, nb::handle key) {
  const std::vector<Subscript> entries = key_in(key);
  const auto is_array = [](const Subscript& entry) {
    return std::holds_alternative<Tensor>(entry);
  };
  // A view takes less time than handing over the GIL.
  if (std::ranges::none_of(entries, is_array)) return subscript(x, entries);
  return without_gil([&] { return subscript(x, entries); });
}

nb::typed<nb::object, Tensor> read_at(nb::handle_t<Tensor> self, nb::handle key) {
  if (is_traced(key)) return package_attribute("_expr", "index_captured")(self, key);
  return nb::cast(read_entries(convert<Tensor>(kIndexOp, self), key));
}

void assign_at(Tensor x, nb::handle key, nb::handle value) {
  const std::vector<Subscript> entries = key_in(key);
  nb::object source = nb::borrow(value);
  if (is_list(value))
    source = package_attribute("_interchange", "asarray")(value, "dtype"_a = x.dtype());
  without_gil(
      [&, operand = convert<Operand>("assign", source)] { assign_subscript(x, entries, operand); });
}

bool contains(const Tensor& x, Given<Operand> value) {
  return without_gil([x, wanted = value.as("in")] {
    return sum(binary(BinaryOp::Equal, x, wanted)).item<int64_t>() > 0;
  });
}

int64_t length(const Tensor& x) {
  if (x.ndim() == 0) throw nb::type_error("a tensor with no axes has no length; use item()");
  return x.shape()[0];
}

}  // namespace

void bind_subscripts(nb::class_<Tensor>& tensor) {
  tensor.def("__getitem__", &read_at, "key"_a.none())
      .def("__setitem__", &assign_at, "key"_a.none(), "value"_a)
      .def("__contains__", &contains)
      .def("__len__", &length)
      .def("__iter__", [](nb::handle_t<Tensor> self) -> nb::typed<nb::iterator, Tensor> {
        length(convert<Tensor>("iter", self));
        return nb::steal<nb::iterator>(PySeqIter_New(self.ptr()));
      });
}

}  // namespace tenfuse::python
