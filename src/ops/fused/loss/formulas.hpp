#pragma once

// The loss as expressions. The target's logit is a dot product of its own, and the GEMMs see only
// the other classes. So `1 - p` never cancels, and the largest term of each gradient is added in
// the wide type.

#include <limits>
#include <vector>

#include "expr/compile.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::loss {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A formula's operands are a product of `x` and the weight, the logit function's numbers, and then
/// those listed. `z` is the logit, and `slope` its derivative by the product.
struct LogitFormulas {
  /// bias -> z, slope.
  Formula logit;

  // The rest are epilogues, whose listed operands follow bias, column, target.

  /// class weight -> the log-sum-exp of the other classes; with smoothing, `sum(class weight * z)`.
  Formula statistics;
  /// shift -> `exp(z - shift) * slope`, or 0 for the target; the sum of the others' `exp(z -
  /// shift)`.
  Formula powers;
  /// class weight, lse, softmax factor, even factor -> the gradient of the product, or 0 for the
  /// target.
  Formula gradient;
};

struct LogitKey {
  DType dtype;
  bool has_bias;
  bool smooths;

  bool operator==(const LogitKey&) const = default;
};

/// They live as long as `function`, whose accumulator is the logit before it.
const LogitFormulas& logit_formulas(const Program& function, const LogitKey& key);

/// The operands of the two formulas below, each a column or a number.
struct RowOperands {
  Operand is_live;
  /// The target's logit, its slope and its class weight.
  Operand picked, slope, weight;
  /// The other classes' log-sum-exp is `shift + log(total)`.
  Operand shift, total;
  /// With smoothing, the sum of class weight times logit.
  Operand spread;
  Operand total_weight;
  /// `1 - smoothing` and `smoothing / classes`.
  Operand own_share, even_share;
  Operand z_loss;
  Operand grad;

  std::vector<Operand> list() const {
    return {is_live, picked,       slope,     weight,     shift,  total,
            spread,  total_weight, own_share, even_share, z_loss, grad};
  }
};

struct RowKey {
  DType dtype;
  bool smooths;
  bool has_z_loss;

  bool operator==(const RowKey&) const = default;
};

/// Each row's loss, and the log-sum-exp of its other classes.
const Formula& row_terms(const RowKey& key);

/// What a row's gradient is made of. That of another class's product is `slope * (softmax *
/// exp(z - lse) - even * class weight)`, and without smoothing `power * exp(z - shift) * slope`.
/// Every one is 0 for a row that is not live, and `lse` is then infinite.
struct RowFactors {
  Tensor of_target, power, lse, softmax, even;
};
/// Gives RowFactors, in order.
const Formula& row_factors(const RowKey& key);

}  // namespace tenfuse::loss
