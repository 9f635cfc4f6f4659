#pragma once

// How Python values become the library's arguments, and its results Python values.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "tenfuse/ops/activation.hpp"
#include "tenfuse/ops/loss.hpp"
#include "tenfuse/ops/random.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/scalar_op.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::python {

namespace nb = nanobind;
using namespace nb::literals;

/// A file's name, in the file system's encoding.
struct Path {
  std::string text;
};

/// Gives `from(op, object)`, which converts or raises in the name of `op`, and the type's hint.
template <class T>
struct Argument;

#define TENFUSE_ARGUMENT(Type, hint)                            \
  template <>                                                   \
  struct Argument<Type> {                                       \
    static constexpr auto kHint = nb::detail::const_name(hint); \
    static Type from(const char* op, nb::handle object);        \
  }

// None is an undefined Tensor, the default Device or Generator, and all Axes.
TENFUSE_ARGUMENT(Tensor, "tenfuse._hints.TensorLike");
TENFUSE_ARGUMENT(Operand, "tenfuse._hints.Operand");
TENFUSE_ARGUMENT(Scalar, "float");
TENFUSE_ARGUMENT(Shape, "int | collections.abc.Sequence[int]");
TENFUSE_ARGUMENT(Axes, "int | collections.abc.Sequence[int]");
TENFUSE_ARGUMENT(DType, "tenfuse._hints.DTypeLike");
TENFUSE_ARGUMENT(Device, "str");
TENFUSE_ARGUMENT(ActivationFunction, "tenfuse._hints.Activation");
TENFUSE_ARGUMENT(UnaryOp, "str");
TENFUSE_ARGUMENT(BinaryOp, "str");
TENFUSE_ARGUMENT(ReduceOp, "str");
TENFUSE_ARGUMENT(Reduction, "str");
TENFUSE_ARGUMENT(Generator, "tenfuse._core.Generator");
TENFUSE_ARGUMENT(Path, "tenfuse._hints.Path");
TENFUSE_ARGUMENT(std::string, "str");
TENFUSE_ARGUMENT(int64_t, "int");
TENFUSE_ARGUMENT(double, "float");
TENFUSE_ARGUMENT(bool, "bool");
#undef TENFUSE_ARGUMENT

template <class T>
T convert(const char* op, nb::handle object) {
  return Argument<T>::from(op, object);
}

/// Raises TypeError.
[[noreturn]] void wrong_type(const char* op, const char* expected, nb::handle object);
/// The items of an iterable.
nb::tuple items_of(const char* op, nb::handle iterable);

template <class T>
struct Argument<std::optional<T>> {
  static constexpr auto kHint = Argument<T>::kHint;
  static std::optional<T> from(const char* op, nb::handle object) {
    if (object.is_none()) return std::nullopt;
    return convert<T>(op, object);
  }
};

template <class T>
struct Argument<std::vector<T>> {
  static constexpr auto kHint = nb::detail::const_name("collections.abc.Iterable[") +
                                Argument<T>::kHint + nb::detail::const_name("]");
  static std::vector<T> from(const char* op, nb::handle object) {
    std::vector<T> values;
    for (nb::handle item : items_of(op, object)) values.push_back(convert<T>(op, item));
    return values;
  }
};

/// A parameter that is yet to be converted to a `T`. Nanobind's own conversions cannot raise, so
/// they could not say which value is wrong, nor why.
template <class T>
struct Given {
  nb::handle object;
  T as(const char* op) const { return convert<T>(op, object); }
};

/// The tensor that `object` is, or null.
Tensor* tensor_in(nb::handle object);
/// Nothing unless `object` is a Python or NumPy number.
std::optional<Scalar> number_in(const char* op, nb::handle object);
/// Whether `object` is a NumPy array. This does not import NumPy.
bool is_numpy_array(nb::handle object);

/// An attribute of one of the package's Python modules.
nb::object package_attribute(const char* module, const char* attribute);

nb::object to_python(const Scalar& number);
nb::object to_python(const Shape& shape);
nb::object to_python(DType dtype);
nb::object to_python(Device device);

inline std::optional<Tensor> if_defined(Tensor tensor) {
  if (!tensor.defined()) return std::nullopt;
  return tensor;
}

/// Lets other Python threads run until it goes out of scope. None of them can convert or move a
/// module meanwhile.
class ReleasedGil {
 public:
  ReleasedGil();
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil();

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

/// `work()`, while other Python threads run.
template <class Work>
auto without_gil(const Work& work) {
  const ReleasedGil released;
  return work();
}

/// Binds `function` in a module or a class: it converts the arguments, and runs without the GIL.
/// Functions of one signature share their code, which keeps the build short.
template <class Scope, class Result, class... Parameters, class... Extras>
void define(Scope& scope, const char* op, Result (*function)(Parameters...),
            const Extras&... extras) {
  scope.def(
      op,
      [=](Given<std::decay_t<Parameters>>... given) {
        std::tuple<std::decay_t<Parameters>...> arguments{given.as(op)...};
        const ReleasedGil released;
        return std::apply(function, arguments);
      },
      extras...);
}

template <class T>
struct ResultCaster {
  using Value = T;
  static nb::handle from_cpp(const T& value, nb::rv_policy /*policy*/,
                             nb::detail::cleanup_list* /*cleanup*/) noexcept {
    try {
      return to_python(value).release();
    } catch (nb::python_error& error) {
      error.restore();
      return {};
    }
  }
};

}  // namespace tenfuse::python

namespace nanobind::detail {

template <class T>
struct type_caster<tenfuse::python::Given<T>> {
  NB_TYPE_CASTER(tenfuse::python::Given<T>, tenfuse::python::Argument<T>::kHint)
  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value.object = source;
    return true;
  }
};

template <>
struct type_caster<tenfuse::Scalar> : tenfuse::python::ResultCaster<tenfuse::Scalar> {
  static constexpr auto Name = const_name("float");
};
template <>
struct type_caster<tenfuse::Shape> : tenfuse::python::ResultCaster<tenfuse::Shape> {
  static constexpr auto Name = const_name("tuple[int, ...]");
};
template <>
struct type_caster<tenfuse::DType> : tenfuse::python::ResultCaster<tenfuse::DType> {
  static constexpr auto Name = const_name("tenfuse._dtype.DType");
};
template <>
struct type_caster<tenfuse::Device> : tenfuse::python::ResultCaster<tenfuse::Device> {
  static constexpr auto Name = const_name("tenfuse._device.Device");
};

}  // namespace nanobind::detail
