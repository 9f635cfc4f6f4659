#include "ops/fused/builtin_epilogue.hpp"

#include <cmath>

#include "ops/core/apply_gemm.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse {
namespace {

[[noreturn]] void needs_floating_result(const char* op, std::string_view what) {
  fail<DTypeMismatch>(op, what, " needs a floating result, and this matmul is an integer one; ",
                      "call gemm with a floating out_dtype");
}

Scalar as_scale(const char* op, const Scalar& factor, bool integer) {
  if (!integer) return factor.to_double();
  if (factor.to_double() != std::trunc(factor.to_double()))
    needs_floating_result(op, concat("a factor of ", factor));
  return factor.to_int64();
}

}  // namespace

const Formula& BuiltinEpilogue::formula() const {
  const auto make = [](const BuiltinEpilogue& has) {
    const auto [acc, bias, c, residual, alpha, beta] = operands<6>();
    Expr z = has.converts ? acc.astype(compute_type(has.dtype)) : acc;
    if (has.alpha) z = alpha * z;
    if (has.c) z = z + (has.beta ? beta * c : c);
    if (has.bias) z = z + bias;
    const Expr activated = activate(has.activation, z, has.dtype, FirstNumber);
    Results results = {{has.residual ? activated + residual : activated, has.dtype}};
    if (has.keeps_preactivation)
      results.push_back({preactivation(has.activation, z, has.dtype), has.dtype});
    return results;
  };
  return cached_formula(make, *this);
}

ProgramCall builtin_call(const char* op, const Tensor& a, const Tensor& b,
                         const GemmOptions& options, bool keeps_preactivation) {
  const Shape shape = check_matmul(op, a, b);
  const DType dtype = options.out_dtype.value_or(options.out.defined() ? options.out.dtype()
                                                                       : matmul_dtype(a.dtype()));
  const bool integer = !is_floating(a.dtype()) && !is_floating(dtype);
  const auto check_term = [&](const char* name, const Tensor& term) {
    if (!term.defined()) return;
    check_broadcasts(op, name, term, shape);
    common_device(op, {a, term});
    if (integer && is_floating(term.dtype()))
      needs_floating_result(op, concat("a ", term.dtype(), ' ', name));
  };
  check_term("bias", options.bias);
  check_term("residual", options.residual);
  check_term("c", options.c);
  if (integer && options.activation != Activation::None && options.activation != Activation::Relu) {
    const std::optional<Activation> named = options.activation.named();
    needs_floating_result(op, named ? name(*named) : "a function as the activation");
  }
  const bool reads_c = options.beta.to_double() != 0;
  if (reads_c && !options.c.defined()) {
    fail<InvalidArgument>(op, "beta is ", options.beta, ", but there is no c for it to scale");
  }

  // Only the default, the integer 1, goes without a multiplication: an alpha that passes
  // through 1.0 keeps its kernel.
  const BuiltinEpilogue epilogue{
      .dtype = dtype,
      .activation = options.activation.form(),
      .bias = options.bias.defined(),
      .c = reads_c,
      .residual = options.residual.defined(),
      .alpha = is_floating(options.alpha.dtype()) || options.alpha.to_int64() != 1,
      .beta = reads_c,
      .converts = !is_floating(a.dtype()) && is_floating(dtype),
      .keeps_preactivation = keeps_preactivation};
  std::vector<Operand> operands = {Tensor(),
                                   options.bias,
                                   options.c,
                                   options.residual,
                                   as_scale(op, options.alpha, integer),
                                   as_scale(op, options.beta, integer)};
  const std::vector<Scalar>& numbers = options.activation.numbers();
  operands.insert(operands.end(), numbers.begin(), numbers.end());
  const Program& program = program_for(epilogue.formula(), operands, matmul_dtype(a.dtype()));
  return {op,
          program,
          shape,
          a.device(),
          std::move(operands),
          a,
          b,
          dtype == matmul_dtype(a.dtype()) ? std::optional(dtype) : std::nullopt};
}

}  // namespace tenfuse
