#include "tenfuse/ops/elementwise.hpp"

#include "ops/core/apply_map.hpp"
#include "ops/core/in_place.hpp"

namespace tenfuse {
namespace {

/// A formula for each value of `Op`, found by index: this is the path of every small op.
template <class Op, class Make>
const Formula& formula_of(Op op, Make make) {
  static const auto* const table = [&] {
    auto* formulas = new std::vector<std::unique_ptr<Formula>>;
    for (const Op each : all<Op>()) formulas->push_back(std::make_unique<Formula>(make(each)));
    return formulas;
  }();
  return *table->at(static_cast<size_t>(op));
}

const Formula& binary_formula(BinaryOp op, const Operand& b) {
  if (op == BinaryOp::Pow && !b.is_tensor()) {
    if (const std::optional<int> exponent = small_exponent(b.number())) {
      const auto power = [](int exponent, bool is_real) {
        return pow(Expr::operand(0),
                   is_real ? Scalar(static_cast<double>(exponent)) : Scalar(exponent));
      };
      return cached_formula(power, *exponent, is_floating(b.number().dtype()));
    }
  }
  return formula_of(op,
                    [](BinaryOp each) { return binary(each, Expr::operand(0), Expr::operand(1)); });
}

/// Runs `function`, which takes and gives Exprs, on `given`.
template <class Function, class... Given>
Tensor compose(const char* op, Function /*function*/, const Given&... given) {
  const Formula& formula =
      cached_formula([] { return std::apply(Function{}, operands<sizeof...(Given)>()); });
  return apply_map(op, formula, {given...})[0];
}

/// Runs the overload of `name` that takes Exprs.
#define TENFUSE_COMPOSE(name, ...) \
  compose(                         \
      #name, [](auto... in) { return name(in...); }, __VA_ARGS__)

}  // namespace

Tensor unary(UnaryOp op, const Tensor& x) {
  const char* label = name(op).data();
  return apply_map(
      label, formula_of(op, [](UnaryOp each) { return unary(each, Expr::operand(0)); }), {x})[0];
}

Tensor binary(BinaryOp op, const Operand& a, const Operand& b) {
  const char* label = name(op).data();
  return apply_map(label, binary_formula(op, b), {a, b})[0];
}

Tensor activate(Activation activation, const Tensor& x) {
  const char* label = name(activation).data();
  if (activation == Activation::None) return x;
  return apply_map(
      label,
      formula_of(activation, [](Activation each) { return activate(each, Expr::operand(0)); }),
      {x})[0];
}

Tensor& binary_in_place(BinaryOp op, Tensor& a, const Operand& b) {
  const char* label = name(op).data();
  check_defined(label, {a, b});
  common_device(label, {a, b});
  if (b.is_tensor()) check_broadcasts(label, "the right side", b.tensor(), a.shape());
  const DType result = program_for(binary_formula(op, b), {a, b}).outputs()[0].dtype;
  if (kind_rank(result) > kind_rank(a.dtype())) {
    fail<DTypeMismatch>(label, "a ", result, " result cannot be written into a ", a.dtype(),
                        " tensor");
  }
  if (tracked_operands(label, {a, b}) == 0) {
    const auto make = [](const Formula* formula, DType dtype) {
      return Result{formula->results()[0].value, dtype};
    };
    write_map(label, cached_formula(make, &binary_formula(op, b), a.dtype()), {a, b}, {a});
    return a;
  }
  check_recordable_in_place(label, a);
  record_in_place(a, binary(op, a, b).astype(a.dtype()));
  return a;
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  check_defined("where", {condition});
  check_same_dtype("where", "the condition", condition, DType::Bool);
  return TENFUSE_COMPOSE(where, condition, a, b);
}

Tensor clip(const Tensor& x, const Operand& low, const Operand& high) {
  return TENFUSE_COMPOSE(clip, x, low, high);
}

Tensor tan(const Tensor& x) { return TENFUSE_COMPOSE(tan, x); }
Tensor rsqrt(const Tensor& x) { return TENFUSE_COMPOSE(rsqrt, x); }
Tensor isinf(const Tensor& x) { return TENFUSE_COMPOSE(isinf, x); }
Tensor signbit(const Tensor& x) { return TENFUSE_COMPOSE(signbit, x); }
Tensor imag(const Tensor& x) { return TENFUSE_COMPOSE(imag, x); }

Tensor logical_and(const Operand& a, const Operand& b) {
  return TENFUSE_COMPOSE(logical_and, a, b);
}
Tensor logical_or(const Operand& a, const Operand& b) { return TENFUSE_COMPOSE(logical_or, a, b); }
Tensor logical_xor(const Operand& a, const Operand& b) {
  return TENFUSE_COMPOSE(logical_xor, a, b);
}

Tensor softplus(const Tensor& x, const Operand& beta, const Operand& threshold) {
  return TENFUSE_COMPOSE(softplus, x, beta, threshold);
}
Tensor leaky_relu(const Tensor& x, const Operand& negative_slope) {
  return TENFUSE_COMPOSE(leaky_relu, x, negative_slope);
}
Tensor elu(const Tensor& x, const Operand& alpha) { return TENFUSE_COMPOSE(elu, x, alpha); }

}  // namespace tenfuse
