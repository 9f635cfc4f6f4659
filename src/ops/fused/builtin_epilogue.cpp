#include "ops/fused/builtin_epilogue.hpp"

#include <cmath>

#include "expr/op_table.hpp"
#include "ops/core/apply_gemm.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse {
namespace {

struct Terms {
  DType dtype;
  Activation activation;
  bool converts;
  bool alpha;
  bool c;
  bool bias;
  bool residual;
  bool keep;

  bool operator==(const Terms&) const = default;
};

Results epilogue_results(const Terms& terms) {
  const auto [acc, bias, residual, alpha, beta, c] = operands<6>();
  Expr z = terms.converts ? acc.astype(compute_type(terms.dtype)) : acc;
  if (terms.alpha) z = alpha * z;
  if (terms.c) z = z + beta * c;
  if (terms.bias) z = z + bias;
  const Expr activated = activate(terms.activation, z);
  Results results = {{terms.residual ? activated + residual : activated, terms.dtype}};
  if (terms.keep)
    results.push_back({gradient_reads_result(terms.activation) ? activated : z, terms.dtype});
  return results;
}

[[noreturn]] void needs_floating_result(const char* op, std::string_view what) {
  fail<DTypeMismatch>(op, what, " needs a floating result, and this product is an integer one; ",
                      "call gemm with a floating out_dtype");
}

Scalar as_factor(const char* op, const Scalar& factor, bool integer) {
  if (!integer) return factor.to_double();
  if (factor.to_double() != std::trunc(factor.to_double()))
    needs_floating_result(op, concat("a factor of ", factor));
  return factor.to_int64();
}

}  // namespace

BuiltinEpilogue::BuiltinEpilogue(const char* op, const Tensor& a, const Tensor& b,
                                 const GemmOptions& options, bool keep) {
  const Shape shape = check_matmul(op, a, b);
  const DType dtype = options.out_dtype.value_or(options.out.defined() ? options.out.dtype()
                                                                       : matmul_dtype(a.dtype()));
  const bool integer = !is_floating(a.dtype()) && !is_floating(dtype);
  const auto check_term = [&](const char* name, const Tensor& term) {
    if (!term.defined()) return;
    check_broadcasts(op, name, term, shape);
    if (integer && is_floating(term.dtype()))
      needs_floating_result(op, concat("a ", term.dtype(), ' ', name));
  };
  check_term("bias", options.bias);
  check_term("residual", options.residual);
  check_term("c", options.c);
  if (integer && options.activation != Activation::None && options.activation != Activation::Relu) {
    needs_floating_result(op, name(options.activation));
  }
  const bool reads_c = options.beta.to_double() != 0;
  if (reads_c && !options.c.defined()) {
    fail<InvalidArgument>(op, "beta is ", options.beta, ", but there is no c for it to scale");
  }
  if (options.out.defined()) {
    check_same_shape(op, "out", options.out, shape);
    check_same_dtype(op, "out", options.out, dtype);
    common_device(op, {a, options.out});
  }

  // Only the default, the integer 1, goes without a multiplication: an alpha that passes
  // through 1.0 keeps its kernel.
  const bool scales = is_floating(options.alpha.dtype()) || options.alpha.to_int64() != 1;
  formula = &cached_formula([](const Terms& terms) { return epilogue_results(terms); },
                            Terms{.dtype = dtype,
                                  .activation = options.activation,
                                  .converts = !is_floating(a.dtype()) && is_floating(dtype),
                                  .alpha = scales,
                                  .c = reads_c,
                                  .bias = options.bias.defined(),
                                  .residual = options.residual.defined(),
                                  .keep = keep});
  operands = {options.bias, options.residual, as_factor(op, options.alpha, integer),
              as_factor(op, options.beta, integer), options.c};
}

const Formula& activation_gradient_formula(Activation activation, DType dtype, bool summed) {
  const auto make = [](Activation activation, DType dtype, bool summed) {
    const auto [grad, kept] = operands<2>();
    const Expr result = activation_gradient(activation, grad, kept, kept);
    return summed ? Results{{result, dtype}, {result, dtype, ReduceAxis::Rows}}
                  : Results{{result, dtype}};
  };
  return cached_formula(make, activation, dtype, summed);
}

}  // namespace tenfuse
