#include "tenfuse/ops/rng_state.hpp"

#include "ops/array/random_state.hpp"
#include "ops/core/check.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse {

Tensor get_rng_state(const Generator& generator) {
  std::vector<int64_t> numbers = {static_cast<int64_t>(generator.seed()),
                                  static_cast<int64_t>(generator.advance(0))};
  if (const uint64_t forks = generator.state().forks)
    numbers.push_back(static_cast<int64_t>(forks));
  return asarray(numbers);
}

void set_rng_state(const Tensor& state, const Generator& generator) {
  constexpr const char* kOp = "set_rng_state";
  check_defined(kOp, {state});
  check_same_dtype(kOp, "the state", state, DType::Int64);
  if (state.shape() != Shape{3}) check_same_shape(kOp, "the state", state, {2});
  const std::vector<int64_t> numbers = state.to_vector<int64_t>();
  generator.manual_seed(numbers[0]);
  generator.advance(numbers[1]);
  if (numbers.size() == 3) generator.state().forks = numbers[2];
}

}  // namespace tenfuse
