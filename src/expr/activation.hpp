#pragma once

#include "tenfuse/ops/activation.hpp"

namespace tenfuse {

using detail::ActivationForm;

/// `z` as the activation of a call whose result is a `dtype` takes it.
Expr preactivation(const ActivationForm& form, const Expr& z, DType dtype);

/// The activation of `z` in such a call. Its numbers are the operands from `first_number` on.
Expr activate(const ActivationForm& form, const Expr& z, DType dtype, int first_number);

}  // namespace tenfuse
