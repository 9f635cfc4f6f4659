#include "support/assertions.hpp"

#include <algorithm>
#include <cmath>
#include <exception>

#include "support/formats.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionSuccess;

constexpr int64_t kElementsShown = 4;

Shape coordinates(int64_t index, Shape shape) {
  for (int64_t axis = shape.size() - 1; axis >= 0; --axis) {
    const int64_t size = shape[axis];
    shape[axis] = index % size;
    index /= size;
  }
  return shape;
}

bool is_within(double actual, double expected, double bound, DType dtype) {
  if (actual == expected || std::abs(actual - expected) <= bound) return true;
  if (std::isnan(actual) || std::isnan(expected)) return std::isnan(actual) && std::isnan(expected);
  // A value past the dtype's range overflows or saturates.
  return bound > 0 && is_floating(dtype) &&
         (actual == reference::convert(expected + bound, dtype) ||
          actual == reference::convert(expected - bound, dtype)) &&
         (std::isinf(actual) || actual == reference::convert(actual * kInf, dtype));
}

AssertionResult compare(const Tensor& tensor, const Array& expected) {
  if (!tensor.defined()) return AssertionFailure() << "the tensor is undefined";
  if (tensor.shape() != expected.shape) {
    return AssertionFailure() << "the shape is " << tensor.shape() << ", not " << expected.shape;
  }
  const Array actual = host(tensor);
  testing::Message shown;
  int64_t wrong = 0;
  int64_t last = 0;
  for (int64_t i = 0; i < actual.size(); ++i) {
    if (is_within(actual.values[i], expected.values[i], expected.errors[i], actual.dtype)) continue;
    last = i;
    if (++wrong > kElementsShown) continue;
    shown << "\n  " << coordinates(i, actual.shape) << " is " << actual.values[i] << ", not "
          << expected.values[i] << " within " << static_cast<float>(expected.errors[i]);
  }
  if (wrong == 0) return AssertionSuccess();
  return AssertionFailure() << wrong << " wrong in " << actual.dtype << " " << actual.shape
                            << ", the last at " << coordinates(last, actual.shape) << shown;
}

}  // namespace

AssertionResult matches(const Tensor& actual, const Array& expected) {
  if (!actual.defined() || !is_floating(actual.dtype())) return compare(actual, expected);
  return compare(actual, astype(expected, actual.dtype()));
}

AssertionResult equals(const Tensor& actual, const Array& expected) {
  return compare(actual, Array(expected.shape, expected.values));
}

AssertionResult has_values(const Tensor& actual, const std::vector<double>& expected,
                           double tolerance) {
  if (!actual.defined()) return AssertionFailure() << "the tensor is undefined";
  if (actual.size() != std::ssize(expected)) {
    return AssertionFailure() << "the shape is " << actual.shape() << ", for " << expected.size()
                              << " values";
  }
  Array array(actual.shape(), expected);
  std::ranges::fill(array.errors, tolerance);
  return compare(actual, array);
}

AssertionResult same_bits(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype()) return AssertionFailure() << a.dtype() << " is not " << b.dtype();
  if (a.shape() == b.shape() && bytes_of(a) == bytes_of(b)) return AssertionSuccess();
  return AssertionFailure() << "the bits differ: " << equals(a, host(b)).message();
}

AssertionResult fails(const std::type_info& type, const std::function<void()>& action,
                      std::initializer_list<std::string_view> fragments) {
  try {
    action();
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    if (typeid(error) != type) {
      return AssertionFailure() << "it throws " << typeid(error).name() << ": " << message;
    }
    for (const std::string_view fragment : fragments) {
      if (message.find(fragment) == std::string_view::npos) {
        return AssertionFailure() << "\"" << fragment << "\" is not in \"" << message << "\"";
      }
    }
    return AssertionSuccess();
  }
  return AssertionFailure() << "it throws nothing";
}

int64_t launches(const std::function<void()>& action) {
  const int64_t before = stats().launches;
  action();
  return stats().launches - before;
}

}  // namespace tenfuse::test
