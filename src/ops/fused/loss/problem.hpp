#pragma once

#include <array>

#include "ops/core/check.hpp"
#include "ops/fused/loss/formulas.hpp"
#include "tenfuse/ops/fused.hpp"
#include "tenfuse/ops/linear_cross_entropy.hpp"

namespace tenfuse::loss {

inline constexpr const char* kOp = "linear_cross_entropy";

/// Of `x`, the weight and the bias.
using Wanted = std::array<bool, 3>;
using Gradients = std::array<Tensor, 3>;

/// All of a call but its tensors.
struct Settings {
  explicit Settings(const LinearCrossEntropyOptions& options);

  Reduction reduction;
  int64_t ignore_index;
  double smoothing;
  double z_loss;
  int64_t chunk_rows;
  Epilogue logit_fn;
};

/// A validated call.
struct Problem {
  Problem(const Settings& settings, const Tensor& x, const Tensor& weight, const Tensor& target,
          const Tensor& bias, const Tensor& class_weight);

  int64_t rows() const { return x.shape()[0]; }
  int64_t width() const { return x.shape()[1]; }
  int64_t classes() const { return weight.shape()[0]; }
  DType dtype() const { return x.dtype(); }
  DType wide() const { return compute_type(x.dtype()); }
  TensorOptions of(DType dtype) const { return {.dtype = dtype, .device = x.device()}; }
  bool smooths() const { return settings.smoothing > 0; }

  /// `logit`, the logit function's numbers and the `rest`: the operands of a LogitFormula.
  std::vector<Operand> with_logit(const Operand& logit, Operands rest) const;
  const LogitFormulas& formulas() const;
  /// The sum of the class weights.
  Operand total_weight() const;
  /// The sum of the weights of the targets that are not ignored, as [1].
  Tensor mean_divisor() const;

  const Settings& settings;
  /// [rows, width] and [rows].
  Tensor x;
  Tensor target;
  Tensor weight;
  /// In the `wide` type, or undefined.
  Tensor bias;
  Tensor class_weight;
};

}  // namespace tenfuse::loss
