// The Tensor class: its properties, its methods, and its conversions to Python's own types.

#include <array>
#include <limits>

#include "cycles.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::python {
namespace {

Scalar only_element(const Tensor& x) {
  return without_gil([x] { return x.scalar(); });
}

Tensor reversed_axes(const Tensor& x) {
  Shape axes;
  for (int64_t axis = x.ndim() - 1; axis >= 0; --axis) axes.push_back(axis);
  return permute_dims(x, axes);
}

nb::bytes to_bytes(const Tensor& x) {
  // Another thread may convert `x` once the GIL is released.
  const DType dtype = x.dtype();
  const bool fits = x.size() < std::numeric_limits<Py_ssize_t>::max() / itemsize(dtype);
  if (!fits) throw OutOfMemory("tobytes: the tensor has more bytes than a process can address");
  auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, x.size() * itemsize(dtype)));
  if (!bytes.is_valid()) throw nb::python_error();
  without_gil([x, dtype, data = PyBytes_AS_STRING(bytes.ptr())] { x.copy_to_host(data, dtype); });
  return bytes;
}

bool names_a_dtype(nb::handle value) {
  if (!PyUnicode_Check(value.ptr())) return !value.is_none();
  return nb::cast<bool>(package_attribute("_device", "is_dtype")(value));
}

Tensor moved_and_converted(const Tensor& x, Given<DType> first, Given<DType> second) {
  if (second.object.is_none() && names_a_dtype(first.object)) std::swap(first, second);
  const auto device = convert<std::optional<Device>>("to", first.object);
  const auto dtype = convert<std::optional<DType>>("to", second.object);
  return without_gil([&, x] {
    const Device place = device.value_or(x.device());
    // A GPU may lack one of the two dtypes, and the CPU has them all.
    return (place.is_cpu() ? x.to(place) : x).astype(dtype.value_or(x.dtype())).to(place);
  });
}

void bind_properties(nb::class_<Tensor>& tensor) {
  tensor.def_prop_ro("shape", &Tensor::shape, "The size of each axis.")
      .def_prop_ro("strides", &Tensor::strides, "The step along each axis, in elements.")
      .def_prop_ro("dtype", &Tensor::dtype, "The type of the elements.")
      .def_prop_ro("device", &Tensor::device, "Where the elements are.")
      .def_prop_ro("ndim", &Tensor::ndim, "The number of axes.")
      .def_prop_ro("size", &Tensor::size, "The number of elements.")
      .def_prop_ro("T", &reversed_axes, "A view with the axes in reverse order.")
      .def_prop_ro("mT", &matrix_transpose, "A view with the last two axes swapped.")
      .def("is_contiguous", &Tensor::is_contiguous,
           "Whether the elements lie in row-major order with no gaps.")
      .def(
          "data_ptr", [](const Tensor& x) { return reinterpret_cast<uintptr_t>(x.data()); },
          "The first element's address, on the CPU or on CUDA.");
}

void bind_autograd(nb::class_<Tensor>& tensor) {
  tensor
      .def_prop_rw(
          "requires_grad", &Tensor::requires_grad,
          [](const Tensor& x, bool value) { x.set_requires_grad(value); },
          "Whether ops on this tensor record their gradients.")
      .def(
          "requires_grad_",
          [](nb::handle_t<Tensor> self, bool value) {
            convert<Tensor>("requires_grad_", self).set_requires_grad(value);
            return self;
          },
          "value"_a = true,
          "Makes a floating-point leaf collect a gradient, or stop. Returns this tensor.")
      .def_prop_ro("is_leaf", &Tensor::is_leaf, "Whether no recorded op produced this tensor.")
      .def_prop_rw(
          "grad", [](const Tensor& x) { return if_defined(x.grad()); },
          [](const Tensor& x, const std::optional<Tensor>& value) {
            x.set_grad(value.value_or(Tensor()));
          },
          nb::for_setter("value"_a.none()),
          "What `backward` has collected for this leaf, or None. Assign None to clear it.")
      .def("detach", &Tensor::detach, "The same memory, outside the autograd graph.");
  define(
      tensor, "backward",
      +[](const Tensor& y, const Tensor& grad, bool retain) { y.backward(grad, retain); },
      "grad"_a = nb::none(), "retain_graph"_a = false,
      "Adds to the `grad` of every leaf that this tensor depends on. `grad` may be left out for a\n"
      "single element. What the graph saved is freed unless `retain_graph` is set.");
}

void bind_methods(nb::class_<Tensor>& tensor) {
  tensor.def(
      "to", &moved_and_converted, "device"_a = nb::none(), "dtype"_a = nb::none(),
      "This tensor on `device` and as `dtype`, copied only if need be. A dtype may also come\n"
      "first, alone. Differentiable.");
  define(
      tensor, "astype", +[](const Tensor& x, DType dtype) { return x.astype(dtype); }, "dtype"_a,
      "This tensor if it has `dtype` already, else a converted copy. Differentiable.");
  define(tensor, "contiguous", &contiguous, "This tensor if it is row-major, else such a copy.");
  define(tensor, "clone", &clone, "A row-major copy.");
  tensor.def(
      "reshape",
      [](const Tensor& x, const nb::args& sizes) {
        const nb::handle given = sizes.size() == 1 ? nb::handle(sizes[0]) : sizes.ptr();
        const auto shape = convert<Shape>("reshape", given);
        return without_gil([x, &shape] { return reshape(x, shape); });
      },
      nb::sig("def reshape(self, *shape: int | collections.abc.Sequence[int]) -> Tensor"),
      "`tenfuse.reshape`, with the sizes as a tuple or one by one.");
  const auto reduction = [&](const char* op, auto function, const char* doc) {
    define(tensor, op, function, "axis"_a = nb::none(), "keepdims"_a = false, doc);
  };
  reduction("mean", &mean, "See `tenfuse.mean`.");
  reduction("max", nb::overload_cast<const Tensor&, const Axes&, bool>(&max), "See `tenfuse.max`.");
  reduction("min", nb::overload_cast<const Tensor&, const Axes&, bool>(&min), "See `tenfuse.min`.");
  reduction("argmax", &argmax, "See `tenfuse.argmax`.");
}

void bind_numbers(nb::class_<Tensor>& tensor) {
  tensor.def("item", &only_element, "The only element, as a Python number. Waits for the device.")
      .def("__float__", [](const Tensor& x) { return only_element(x).to_double(); })
      .def("__int__", [](const Tensor& x) { return nb::int_(to_python(only_element(x))); })
      .def("__bool__", [](const Tensor& x) { return only_element(x).to_double() != 0; })
      .def("__index__", [](const Tensor& x) {
        if (!is_integer(x.dtype()) || x.ndim() != 0) {
          throw nb::type_error("only an integer tensor with no axes can stand for an integer");
        }
        return only_element(x).to_int64();
      });
}

void bind_text(nb::class_<Tensor>& tensor) {
  tensor.def("__repr__", [](const Tensor& x) { return without_gil([x] { return to_string(x); }); })
      .def(
          "__format__",
          [](nb::handle_t<Tensor> self, const nb::str& format) {
            if (nb::len(format) == 0) return nb::repr(self);
            return nb::str(self.attr("item")().attr("__format__")(format));
          },
          "format"_a);
}

/// The methods that need NumPy or `copy` are written in Python.
void bind_interchange(nb::class_<Tensor>& tensor) {
  const auto forward = [&](const char* method, const char* function, const char* signature,
                           const char* doc) {
    tensor.def(
        method,
        [function](nb::handle self, const nb::args& arguments, const nb::kwargs& keywords) {
          return package_attribute("_interchange", function)(self, *arguments, **keywords);
        },
        nb::sig(signature), doc);
  };
  forward("numpy", "to_numpy", "def numpy(self) -> tenfuse._hints.NumpyArray",
          "The values as a NumPy array. It shares the memory of a CPU tensor that needs no\n"
          "gradient, and is a copy otherwise. bfloat16 and FP8 widen to float32.");
  forward("__array__", "to_numpy",
          "def __array__(self, dtype: typing.Any = None, copy: bool | None = None) -> "
          "tenfuse._hints.NumpyArray",
          "Serves `numpy.asarray`.");
  forward("__array_function__", "array_function",
          "def __array_function__(self, func: typing.Any, types: typing.Any, args: typing.Any, "
          "kwargs: typing.Any) -> typing.Any",
          "NumPy's functions work on the values, and give NumPy's results.");
  forward("__array_namespace__", "array_namespace",
          "def __array_namespace__(self, *, api_version: str | None = None) -> typing.Any",
          "For libraries that are written to the array API standard: `tenfuse`, with new tensors "
          "on this one's device.");
  forward("to_device", "to_device",
          "def to_device(self, device: str, /, *, stream: None = None) -> Tensor",
          "`to(device)`, under the array API standard's name.");
  forward("tolist", "to_list", "def tolist(self) -> typing.Any",
          "The values as nested lists of Python numbers.");
  forward("__reduce__", "pickled", "def __reduce__(self) -> tuple[typing.Any, ...]",
          "Pickles the values, the dtype, the device and `requires_grad`.");
  forward("__deepcopy__", "deep_copy",
          "def __deepcopy__(self, memo: dict[int, typing.Any]) -> Tensor",
          "A new leaf with copies of the values and of the gradient.");
  tensor.def("tobytes", &to_bytes, "The elements in row-major order.");
  // With this, `array + tensor` comes to the tensor's operator.
  tensor.attr("__array_priority__") = 1000;
}

}  // namespace

nb::class_<Tensor> bind_tensor(nb::module_& module) {
  // No `tp_clear` is needed: a cycle through a tensor also runs through a function's closure.
  static const std::array<PyType_Slot, 2> kSlots = {
      {{Py_tp_traverse, reinterpret_cast<void*>(traverse_tensor)}, {0, nullptr}}};
  nb::class_<Tensor> tensor(
      module, "Tensor", nb::is_final(), nb::is_weak_referenceable(), nb::type_slots(kSlots.data()),
      "A strided view of memory on a device, and its place in the autograd graph.\n\n"
      "Make one with `asarray`, `from_dlpack`, `zeros`, `randn` and the like.");
  bind_properties(tensor);
  bind_autograd(tensor);
  bind_methods(tensor);
  bind_numbers(tensor);
  bind_text(tensor);
  bind_interchange(tensor);
  return tensor;
}

}  // namespace tenfuse::python
