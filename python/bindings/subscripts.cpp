// Basic indexing: integers, slices, None and an ellipsis, which all give views.

#include "bindings.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::python {
namespace {

constexpr const char* kOp = "index";

bool is_ellipsis(nb::handle entry) { return entry.ptr() == Py_Ellipsis; }

int64_t integer_entry(nb::handle entry) {
  const Tensor* tensor = tensor_in(entry);
  const bool has_axes = tensor != nullptr
                            ? tensor->ndim() > 0
                            : is_numpy_array(entry) && nb::cast<int>(entry.attr("ndim")) > 0;
  if (has_axes || PyBool_Check(entry.ptr()) || !PyIndex_Check(entry.ptr())) {
    wrong_type(kOp, "an integer, a slice, None or ... (for the rest, use index_select or where)",
               entry);
  }
  // Clamps, so that a huge integer is out of range like any other.
  const Py_ssize_t value = PyNumber_AsSsize_t(entry.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

Tensor sliced(const Tensor& x, int64_t axis, nb::handle entry) {
  Py_ssize_t start = 0;
  Py_ssize_t stop = 0;
  Py_ssize_t step = 0;
  if (PySlice_Unpack(entry.ptr(), &start, &stop, &step) != 0) throw nb::python_error();
  const Py_ssize_t count = PySlice_AdjustIndices(x.shape()[axis], &start, &stop, step);
  if (count == 0) return slice(x, axis, 0, 0);
  if (count == 1) return slice(x, axis, start, start + 1);
  return slice(x, axis, start, stop < 0 ? std::nullopt : std::optional<int64_t>(stop), step);
}

/// The axes of `x` that an ellipsis among `entries` stands for.
int64_t axes_left_over(const Tensor& x, const nb::tuple& entries) {
  int64_t indexed = 0;
  int64_t ellipses = 0;
  for (nb::handle entry : entries) {
    if (is_ellipsis(entry)) {
      ++ellipses;
    } else if (!entry.is_none()) {
      ++indexed;
    }
  }
  if (ellipses > 1) throw IndexOutOfRange("index: there may be only one ellipsis");
  if (indexed > x.ndim()) {
    throw IndexOutOfRange("index: " + std::to_string(indexed) + " indices for a tensor of " +
                          std::to_string(x.ndim()) + " axes");
  }
  return x.ndim() - indexed;
}

Tensor view_at(Tensor x, nb::handle key) {
  const nb::tuple entries =
      PyTuple_Check(key.ptr()) ? nb::borrow<nb::tuple>(key) : nb::make_tuple(key);
  const int64_t left_over = axes_left_over(x, entries);
  int64_t axis = 0;
  for (nb::handle entry : entries) {
    if (is_ellipsis(entry)) {
      axis += left_over;
    } else if (entry.is_none()) {
      x = expand_dims(x, axis++);
    } else if (PySlice_Check(entry.ptr())) {
      x = sliced(x, axis++, entry);
    } else {
      x = select(x, axis, integer_entry(entry));
    }
  }
  return x;
}

void assign_at(const Tensor& x, nb::handle key, nb::handle value) {
  const Tensor target = view_at(x, key);
  nb::object source = nb::borrow(value);
  if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr())) {
    source = package_attribute("_interchange", "asarray")(value, "dtype"_a = target.dtype());
  }
  auto operand = convert<Operand>("assign", source);
  // As in NumPy, leading axes of size 1 need no counterpart.
  while (operand.is_tensor() && operand.tensor().ndim() > target.ndim() &&
         operand.tensor().shape()[0] == 1) {
    operand = squeeze(operand.tensor(), 0);
  }
  without_gil([&] { assign(target, operand); });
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
  tensor.def("__getitem__", &view_at, "key"_a.none())
      .def("__setitem__", &assign_at, "key"_a.none(), "value"_a)
      .def("__contains__", &contains)
      .def("__len__", &length)
      .def("__iter__", [](nb::handle_t<Tensor> self) -> nb::typed<nb::iterator, Tensor> {
        length(convert<Tensor>("iter", self));
        return nb::steal<nb::iterator>(PySeqIter_New(self.ptr()));
      });
}

}  // namespace tenfuse::python
