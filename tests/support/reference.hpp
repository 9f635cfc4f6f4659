#pragma once

// The library's ops again, as float64 loops on the host. They have the library's names, so one
// generic lambda states both a computation and its right answer.

#include <cstdint>
#include <vector>

#include "tenfuse/dtype.hpp"
#include "tenfuse/scalar_op.hpp"
#include "tenfuse/shape.hpp"

namespace tenfuse::reference {

/// Row-major values, each with a bound on how far a sound kernel may be from it before the final
/// store. Every op passes its inputs' bounds on and adds its own rounding, so a tolerance follows
/// from the dtype and the data, and no test chooses one.
struct Array {
  Array(double number = 0) : values{number}, errors{0} {}
  Array(const Shape& shape, DType dtype)
      : shape(shape), dtype(dtype), values(shape.numel()), errors(values.size()) {}
  Array(const Shape& shape, std::vector<double> values);

  int64_t size() const { return std::ssize(values); }
  /// The precision of arithmetic on these values.
  double epsilon() const;

  Shape shape;
  /// The coarsest dtype that went into it.
  DType dtype = DType::Float64;
  std::vector<double> values;
  std::vector<double> errors;
};

DType coarser(DType a, DType b);
/// The offset of each element of a strided view, in row-major order.
std::vector<int64_t> offsets(const Shape& shape, const Strides& strides);

/// Whether the op refuses floats.
constexpr bool is_bitwise(UnaryOp op) { return op == UnaryOp::BitwiseInvert; }
constexpr bool is_bitwise(BinaryOp op) { return op >= BinaryOp::BitwiseAnd; }
/// Whether the op gives a bool.
constexpr bool is_test(UnaryOp op) { return op == UnaryOp::IsNan || op == UnaryOp::IsFinite; }

/// The ops that take floats.
template <class Op>
std::vector<Op> float_ops() {
  std::vector<Op> ops(all<Op>().begin(), all<Op>().end());
  std::erase_if(ops, [](Op op) { return is_bitwise(op); });
  return ops;
}

double formula(UnaryOp op, double x);
double formula(BinaryOp op, double a, double b);

Array unary(UnaryOp op, const Array& x);
Array binary(BinaryOp op, const Array& a, const Array& b);
Array activate(Activation activation, const Array& x);
/// The activation's derivative at `x`.
Array slope(Activation activation, const Array& x);
Array where(const Array& condition, const Array& a, const Array& b);
Array clip(const Array& x, const Array& low, const Array& high);
/// To a floating dtype. The values stay, so that they can be differentiated, and the bounds grow.
Array astype(const Array& x, DType dtype);

Array abs(const Array& x);
Array exp(const Array& x);
Array log(const Array& x);
Array sqrt(const Array& x);
Array tanh(const Array& x);
Array relu(const Array& x);
Array sigmoid(const Array& x);
Array pow(const Array& a, const Array& b);
Array operator-(const Array& x);
Array operator+(const Array& a, const Array& b);
Array operator-(const Array& a, const Array& b);
Array operator*(const Array& a, const Array& b);
Array operator/(const Array& a, const Array& b);
Array operator<(const Array& a, const Array& b);
Array operator>(const Array& a, const Array& b);

Array reshape(const Array& x, const Shape& shape);
Array broadcast_to(const Array& x, const Shape& shape);
Array permute_dims(const Array& x, const Shape& axes);
Array matrix_transpose(const Array& x);

Array reduce(ReduceOp op, const Array& x, const Shape& axes, bool keepdims = false);
Array sum(const Array& x, const Shape& axes, bool keepdims = false);
Array mean(const Array& x, const Shape& axes, bool keepdims = false);
Array argmax(const Array& x, int64_t axis);
Array softmax(const Array& x, int64_t axis = -1);
Array log_softmax(const Array& x, int64_t axis = -1);
Array softmax_bwd(const Array& grad, const Array& output, int64_t axis = -1);
Array index_select(const Array& x, int64_t axis, const Array& index);
Array index_add(const Array& x, int64_t axis, const Array& index, const Array& source);

Array matmul(const Array& a, const Array& b);
Array linear(const Array& x, const Array& weight, const Array& bias = {},
             Activation activation = Activation::None, const Array& residual = {});

}  // namespace tenfuse::reference
