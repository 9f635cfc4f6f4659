#include "arguments.hpp"

#include <array>
#include <chrono>
#include <thread>

#include "epilogue.hpp"
#include "tenfuse/binding.hpp"
#include "tenfuse/error.hpp"

namespace tenfuse::python {
namespace {

[[noreturn]] void invalid(const char* op, const std::string& cause) {
  throw InvalidArgument(op + (": " + cause));
}

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

bool is_numpy(nb::handle object, const char* type) {
  PyObject* numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy");
  return numpy != nullptr && nb::isinstance(object, nb::handle(numpy).attr(type));
}

std::string_view text_in(const char* op, const char* expected, nb::handle object) {
  if (!PyUnicode_Check(object.ptr())) wrong_type(op, expected, object);
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<size_t>(size)};
}

template <class Op>
Op named(const char* op, const char* kind, nb::handle object) {
  const std::string_view text = text_in(op, "a name", object);
  for (const Op each : all<Op>()) {
    if (name(each) == text) return each;
  }
  std::string choices;
  for (const Op each : all<Op>()) choices.append(choices.empty() ? "" : ", ").append(name(each));
  invalid(op, "there is no " + std::string(kind) + " \"" + std::string(text) + "\"; use one of " +
                  choices);
}

}  // namespace

ReleasedGil::ReleasedGil() { binding::begin_using_tensors(); }

ReleasedGil::~ReleasedGil() {
  binding::end_using_tensors();
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // At exit, Python ends a daemon thread here by unwinding it, which in a destructor would abort
    // the process. From 3.14 on it parks the thread itself, as this does.
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

void wrong_type(const char* op, const char* expected, nb::handle object) {
  PyErr_Format(PyExc_TypeError, "%s: expected %s, got %s", op, expected,
               Py_TYPE(object.ptr())->tp_name);
  throw nb::python_error();
}

nb::tuple items_of(const char* op, nb::handle iterable) {
  if (tensor_in(iterable) != nullptr || !nb::hasattr(iterable, "__iter__")) {
    wrong_type(op, "a list", iterable);
  }
  return nb::borrow<nb::tuple>(checked(PySequence_Tuple(iterable.ptr())));
}

Tensor* tensor_in(nb::handle object) {
  static const nb::handle kType = nb::type<Tensor>();
  const bool found = object.type().is(kType) && nb::inst_ready(object);
  return found ? nb::inst_ptr<Tensor>(object) : nullptr;
}

std::optional<Scalar> number_in(const char* op, nb::handle object) {
  PyObject* raw = object.ptr();
  if (PyFloat_Check(raw)) return PyFloat_AsDouble(raw);
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyLong_Check(raw)) return convert<int64_t>(op, object);
  if (is_numpy(object, "floating")) return nb::cast<double>(nb::float_(object));
  if (is_numpy(object, "integer")) return convert<int64_t>(op, object);
  if (is_numpy(object, "bool_")) return PyObject_IsTrue(raw) == 1;
  return std::nullopt;
}

bool is_numpy_array(nb::handle object) { return is_numpy(object, "ndarray"); }

nb::object package_attribute(const char* module, const char* attribute) {
  return nb::module_::import_((std::string("tenfuse.") + module).c_str()).attr(attribute);
}

Tensor Argument<Tensor>::from(const char* op, nb::handle object) {
  if (const Tensor* tensor = tensor_in(object)) return *tensor;
  if (object.is_none()) return {};
  return binding::borrowed(
      nb::cast<Tensor>(package_attribute("_interchange", "tensor_argument")(op, object)));
}

Operand Argument<Operand>::from(const char* op, nb::handle object) {
  if (const Tensor* tensor = tensor_in(object)) return *tensor;
  if (const auto number = number_in(op, object)) return *number;
  if (object.is_none()) wrong_type(op, "a tensor or a number", object);
  return convert<Tensor>(op, object);
}

Scalar Argument<Scalar>::from(const char* op, nb::handle object) {
  // A tensor with no axes will do, unless that would lose a gradient.
  const Tensor* tensor = tensor_in(object);
  const bool holds_one = tensor != nullptr && tensor->ndim() == 0 && !tensor->requires_grad();
  const auto number = number_in(op, holds_one ? object.attr("item")() : nb::borrow(object));
  if (!number) wrong_type(op, "a number", object);
  return *number;
}

Shape Argument<Shape>::from(const char* op, nb::handle object) {
  const bool is_list = PyTuple_Check(object.ptr()) || PyList_Check(object.ptr()) ||
                       PyRange_Check(object.ptr()) ||
                       (is_numpy_array(object) && nb::cast<int>(object.attr("ndim")) == 1);
  if (!is_list) return {convert<int64_t>(op, object)};
  if (nb::len(object) > kMaxRank) {
    invalid(op, std::to_string(nb::len(object)) + " axes are too many; the most is " +
                    std::to_string(kMaxRank));
  }
  return convert<std::vector<int64_t>>(op, object);
}

Axes Argument<Axes>::from(const char* op, nb::handle object) {
  return object.is_none() ? Axes::all() : Axes(convert<Shape>(op, object));
}

DType Argument<DType>::from(const char* op, nb::handle object) {
  if (PyUnicode_Check(object.ptr())) return parse_dtype(text_in(op, "a dtype", object));
  return parse_dtype(text_in(op, "a dtype", package_attribute("_dtype", "dtype_name")(op, object)));
}

Device Argument<Device>::from(const char* op, nb::handle object) {
  if (object.is_none()) return {};
  return text_in(op, "a device such as \"cpu\" or \"cuda:0\"", object);
}

ActivationFunction Argument<ActivationFunction>::from(const char* op, nb::handle object) {
  if (object.is_none()) return {};
  if (nb::isinstance<nb::str>(object)) return named<Activation>(op, "activation", object);
  const nb::object epilogue = package_attribute("_fused", "traced_activation")(op, object);
  const Traced traced = {convert<std::string>(op, epilogue.attr("_text")),
                         convert<std::vector<Scalar>>(op, epilogue.attr("_numbers"))};
  return [&](const Expr& x) { return traced({&x, 1}); };
}

UnaryOp Argument<UnaryOp>::from(const char* op, nb::handle object) {
  return named<UnaryOp>(op, "unary op", object);
}

BinaryOp Argument<BinaryOp>::from(const char* op, nb::handle object) {
  return named<BinaryOp>(op, "binary op", object);
}

ReduceOp Argument<ReduceOp>::from(const char* op, nb::handle object) {
  return named<ReduceOp>(op, "reduction", object);
}

Reduction Argument<Reduction>::from(const char* op, nb::handle object) {
  const std::string_view text = text_in(op, "a name", object);
  if (text == "none") return Reduction::None;
  if (text == "mean") return Reduction::Mean;
  if (text == "sum") return Reduction::Sum;
  invalid(op, "there is no reduction \"" + std::string(text) + "\"; use none, mean or sum");
}

Generator Argument<Generator>::from(const char* op, nb::handle object) {
  if (object.is_none()) return default_generator();
  Generator* generator = nullptr;
  if (!nb::try_cast(object, generator)) wrong_type(op, "a tenfuse.Generator", object);
  return *generator;
}

Path Argument<Path>::from(const char* /*op*/, nb::handle object) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(object.ptr(), &encoded) == 0) throw nb::python_error();
  return {nb::steal<nb::bytes>(encoded).c_str()};
}

std::string Argument<std::string>::from(const char* op, nb::handle object) {
  return std::string(text_in(op, "a string", object));
}

int64_t Argument<int64_t>::from(const char* op, nb::handle object) {
  if (!PyIndex_Check(object.ptr())) wrong_type(op, "an integer", object);
  int overflow = 0;
  const int64_t value =
      PyLong_AsLongLongAndOverflow(checked(PyNumber_Index(object.ptr())).ptr(), &overflow);
  if (overflow != 0) invalid(op, "an integer does not fit in 64 bits");
  return value;
}

double Argument<double>::from(const char* op, nb::handle object) {
  return convert<Scalar>(op, object).to_double();
}

bool Argument<bool>::from(const char* op, nb::handle object) {
  const auto number = number_in(op, object);
  if (!number) wrong_type(op, "True or False", object);
  return number->to_double() != 0;
}

nb::object to_python(const Scalar& number) {
  if (number.dtype() == DType::Bool) return nb::bool_(number.to_int64() != 0);
  if (number.dtype() == DType::Int64) return nb::int_(number.to_int64());
  return nb::float_(number.to_double());
}

nb::object to_python(const Shape& shape) {
  nb::object tuple = checked(PyTuple_New(shape.size()));
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    PyTuple_SET_ITEM(tuple.ptr(), axis, nb::int_(shape[axis]).release().ptr());
  }
  return tuple;
}

nb::object to_python(DType dtype) {
  // Never released: a static's destructor would run after the interpreter has ended.
  static std::array<nb::handle, kAllDTypes.size()> members;
  nb::handle& member = members[static_cast<size_t>(dtype)];
  if (!member) member = package_attribute("_dtype", "DType")(name(dtype)).release();
  return nb::borrow(member);
}

nb::object to_python(Device device) {
  return package_attribute("_device", "Device")(to_string(device));
}

}  // namespace tenfuse::python
