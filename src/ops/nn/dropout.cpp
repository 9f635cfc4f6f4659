#include "tenfuse/ops/dropout.hpp"

#include "ops/array/random_state.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/probability.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {

Tensor dropout_with(const char* op, const Tensor& x, double p, const Tensor& state) {
  const auto make = [](DType dtype) {
    const auto [value, index, key, first, chance, gain] = operands<6>();
    return Result{value * gain * (random_uniform(key, first + index) >= chance), dtype};
  };
  return apply_map(op, cached_formula(make, x.dtype()),
                   {x, positions(x.shape(), x.device()), select(state, 0, 0), select(state, 0, 1),
                    p, p < 1 ? 1 / (1 - p) : 0.0})[0];
}

Tensor dropout(const Tensor& x, double p, bool training, const Generator& generator) {
  constexpr const char* kOp = "dropout";
  check_floating(kOp, x);
  check_probability(kOp, "p", p);
  if (!training || p == 0) return x;
  return dropout_with(kOp, x, p, take_counters(generator, x.size(), x.device()));
}

}  // namespace tenfuse
