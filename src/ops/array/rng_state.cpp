#include "tenfuse/ops/rng_state.hpp"

#include "ops/core/check.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse {

Tensor get_rng_state(const Generator& generator) {
  return asarray(
      {static_cast<int64_t>(generator.seed()), static_cast<int64_t>(generator.advance(0))});
}

void set_rng_state(const Tensor& state, const Generator& generator) {
  constexpr const char* kOp = "set_rng_state";
  check_defined(kOp, {state});
  check_same_dtype(kOp, "the state", state, DType::Int64);
  check_same_shape(kOp, "the state", state, {2});
  const std::vector<int64_t> numbers = state.to_vector<int64_t>();
  generator.manual_seed(numbers[0]);
  generator.advance(numbers[1]);
}

}  // namespace tenfuse
