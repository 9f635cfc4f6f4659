#include "ops/fused/loss/formulas.hpp"

#include <memory>
#include <numbers>

#include "expr/program_data.hpp"
#include "expr/slopes.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::loss {
namespace {

std::unique_ptr<const LogitFormulas> make_logit_formulas(const Program& function,
                                                         const LogitKey& key) {
  const DType wide = compute_type(key.dtype);
  const auto listed = [&](int index) {
    return Expr::operand(function.data().operand_count + index);
  };
  const Expr acc = Expr::operand(0).astype(wide);
  const Expr linear = key.has_bias ? acc + listed(0) : acc;
  const Expr z = with_accumulator(function, linear)[0].value.astype(wide);
  const std::map<int, Expr> found = slopes(function, bit(0));
  const Expr slope = found.empty() ? Expr(0.0) : substitute(found.at(0), 0, linear);
  const Expr is_target = listed(1) == listed(2);
  // Masked first: a compiler would put all that comes before a select behind a predicate.
  const Expr other = where(is_target, -kInfinity, z);
  // A GPU has an instruction for it, and half precision cannot show the second rounding.
  const auto power_of = [&](const Expr& x) {
    return key.dtype == wide ? exp(x) : exp2(x * std::numbers::log2e);
  };

  Results statistics = {{other, wide, ReduceAxis::Columns, ReduceOp::LogSumExp}};
  if (key.smooths) statistics.push_back({listed(3) * z, wide, ReduceAxis::Columns});

  const Expr power = power_of(other - listed(3));

  // Another kernel found `lse`, and may have rounded a huge logit otherwise.
  const Expr share = listed(5) * power_of(minimum(other - listed(4), 0));
  const Expr of_logit = key.smooths ? share - listed(6) * where(is_target, 0, listed(3)) : share;

  return std::unique_ptr<const LogitFormulas>(new LogitFormulas{
      Formula(Results{{z, wide}, {slope, wide}}), Formula(statistics),
      Formula(Results{{power * slope, key.dtype}, {power, wide, ReduceAxis::Columns}}),
      Formula(Result{of_logit * slope, key.dtype})});
}

/// See RowOperands.
struct Row {
  Expr is_live = Expr::operand(0), picked = Expr::operand(1), slope = Expr::operand(2),
       weight = Expr::operand(3), shift = Expr::operand(4), total = Expr::operand(5),
       spread = Expr::operand(6), total_weight = Expr::operand(7), own_share = Expr::operand(8),
       even_share = Expr::operand(9), z_loss = Expr::operand(10), grad = Expr::operand(11);

  Expr others = shift + log(total);
  /// The log of the odds against the target.
  Expr odds = log(total) + (shift - picked);
  Expr lse = logaddexp(others, picked);
};

Results make_row_terms(const RowKey& key) {
  const Row row;
  Expr term = row.own_share * row.weight * logaddexp(row.odds, 0);
  if (key.smooths) term = term + row.even_share * (row.total_weight * row.lse - row.spread);
  if (key.has_z_loss) term = term + row.z_loss * row.lse * row.lse;
  return {{where(row.is_live, term, 0), key.dtype}, {row.others, key.dtype}};
}

Results make_row_factors(const RowKey& key) {
  const Row row;
  const Expr own = row.grad * row.own_share * row.weight;
  const Expr even = row.grad * row.even_share;
  // What smoothing and the z-loss add to the factor of the softmax.
  Expr more = even * row.total_weight;
  if (key.has_z_loss) more = more + row.grad * 2 * row.z_loss * row.lse;
  const Expr of_target = more * sigmoid(-row.odds) - own * sigmoid(row.odds) - even * row.weight;
  const auto if_live = [&](const Expr& value, double otherwise = 0) {
    return Result{where(row.is_live, value, otherwise), key.dtype};
  };
  return {if_live(of_target * row.slope),
          if_live((own + more) / (row.total + exp(row.picked - row.shift))),
          if_live(row.lse, kInfinity), if_live(own + more), if_live(even)};
}

}  // namespace

const LogitFormulas& logit_formulas(const Program& function, const LogitKey& key) {
  return *remembered<make_logit_formulas>(function, key);
}

const Formula& row_terms(const RowKey& key) {
  return cached_formula([](const RowKey& each) { return make_row_terms(each); }, key);
}

const Formula& row_factors(const RowKey& key) {
  return cached_formula([](const RowKey& each) { return make_row_factors(each); }, key);
}

}  // namespace tenfuse::loss
