#pragma once

#include "expr/activation.hpp"
#include "ops/core/fused_pair.hpp"
#include "tenfuse/ops/matmul.hpp"

namespace tenfuse {

/// `activation(alpha * acc + beta * c + bias) + residual` as `dtype`, with the terms that it has.
struct BuiltinEpilogue {
  /// Its operands. Those of the activation follow.
  enum Slot : uint8_t { Accumulator, Bias, C, Residual, Alpha, Beta, FirstNumber };

  DType dtype;
  ActivationForm activation;
  bool bias = false;
  bool c = false;
  bool residual = false;
  bool alpha = false;
  bool beta = false;
  /// Whether an integer accumulator becomes a float first.
  bool converts = false;
  /// Whether what the activation is given is a second result.
  bool keeps_preactivation = false;

  bool operator==(const BuiltinEpilogue&) const = default;
  const Formula& formula() const;
};

/// Validates `options` against `a @ b`, but for `out`, which only gives the default dtype.
ProgramCall builtin_call(const char* op, const Tensor& a, const Tensor& b,
                         const GemmOptions& options, bool keeps_preactivation = false);

}  // namespace tenfuse
