#pragma once

// Checks for EXPECT_TRUE, which say what differs and where.

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <string_view>
#include <typeinfo>
#include <vector>

#include "support/tensors.hpp"

namespace tenfuse::test {

using testing::AssertionResult;

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

/// The shapes are equal, and each element is within its bound and one rounding. NaN matches NaN.
AssertionResult matches(const Tensor& actual, const Array& expected);
/// The shapes and the values are equal. NaN equals NaN.
AssertionResult equals(const Tensor& actual, const Array& expected);
/// The elements in row-major order are `expected`, give or take `tolerance`.
AssertionResult has_values(const Tensor& actual, const std::vector<double>& expected,
                           double tolerance = 0);
AssertionResult same_bits(const Tensor& a, const Tensor& b);

/// `action` throws exactly `type`, with each of `fragments` in its message.
AssertionResult fails(const std::type_info& type, const std::function<void()>& action,
                      std::initializer_list<std::string_view> fragments);

/// `EXPECT_FAILS(ShapeMismatch, matmul(a, b), "matmul: ", "[8, 64]")`.
#define EXPECT_FAILS(Type, statement, ...) \
  EXPECT_TRUE(::tenfuse::test::fails(typeid(Type), [&] { (void)(statement); }, {__VA_ARGS__}))

/// The kernels that `action` launches.
int64_t launches(const std::function<void()>& action);

}  // namespace tenfuse::test
