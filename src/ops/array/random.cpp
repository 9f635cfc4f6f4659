#include "tenfuse/ops/random.hpp"

#include <pthread.h>

#include <cmath>
#include <numbers>
#include <numeric>

#include "ops/array/random_state.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/number_range.hpp"
#include "ops/core/replay.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

/// A formula over an element's index, the key and the first counter.
using Distribution = Expr (*)(DType dtype);

Expr uniform(DType dtype) {
  const auto [index, key, first] = operands<3>();
  Expr value = random_uniform(key, first + index, dtype);
  if (itemsize(dtype) > 2) return value;
  // Rounding to a half must not reach 1.
  return minimum(value, dtype == DType::Float16 ? 1 - 0x1p-11 : 1 - 0x1p-8);
}

Expr normal(DType dtype) {
  const auto [index, key, first] = operands<3>();
  const Expr counter = first + 2 * index;
  const Expr radius = sqrt(-2 * log(1 - random_uniform(key, counter, dtype)));
  return radius * cos(2 * std::numbers::pi * random_uniform(key, counter + 1, dtype));
}

Tensor draw(const char* op, Distribution distribution, uint64_t counters_each, const Shape& shape,
            const TensorOptions& options, const Generator& generator) {
  const Tensor x = empty(shape, {.dtype = options.dtype, .device = options.device});
  check_floating(op, x);
  const auto [key, first] = take_counter_operands(generator, counters_each * x.size(), x.device());
  const auto make = [](Distribution distribution, DType dtype) {
    return Result{distribution(dtype), dtype};
  };
  write_map(op, cached_formula(make, distribution, x.dtype()),
            {positions(shape, x.device()), key, first}, {x});
  return x.set_requires_grad(options.requires_grad);
}

/// A host framework's graph cannot move the generator on. It gets a key from the generator once,
/// and keeps a counter of its own on the device.
Tensor take_counters_of_graph(const Generator& generator, uint64_t count, Device device) {
  const uint64_t key = random_bits(generator.seed(), generator.advance(1));
  const Tensor state = GraphVariable(device, DType::Int64, {key, 0}).tensor();
  Tensor taken = clone(state);
  Tensor counter = select(state, 0, 1);
  counter += static_cast<int64_t>(count);
  return taken;
}

thread_local uint64_t seed_of_child = 0;

/// Workers that load data would otherwise all draw the same numbers, and again in every epoch.
[[maybe_unused]] const int kForkHandler = pthread_atfork(
    [] {
      Generator::State& state = default_generator().state();
      seed_of_child = random_bits(random_bits(state.seed, state.counter), state.forks++);
    },
    nullptr, [] { manual_seed(seed_of_child); });

}  // namespace

Tensor take_counters(const Generator& generator, uint64_t count, Device device) {
  if (is_captured_by_host(device)) {
    return repeatable([&] { return take_counters_of_graph(generator, count, device); });
  }
  return step_values(device, DType::Int64, 2, [generator, count] {
    return std::vector<Scalar>{generator.seed(), generator.advance(count)};
  });
}

std::array<Operand, 2> take_counter_operands(const Generator& generator, uint64_t count,
                                             Device device) {
  if (!is_capturing() && !is_checkpointing() && !is_captured_by_host(device))
    return {static_cast<int64_t>(generator.seed()), static_cast<int64_t>(generator.advance(count))};
  const Tensor state = take_counters(generator, count, device);
  return {select(state, 0, 0), select(state, 0, 1)};
}

Generator::Generator(uint64_t seed) : state_(std::make_shared<State>()) { manual_seed(seed); }

void Generator::manual_seed(uint64_t seed) const {
  state_->seed = seed;
  state_->counter = 0;
  state_->forks = 0;
}

uint64_t Generator::seed() const { return state_->seed; }
uint64_t Generator::advance(uint64_t count) const { return state_->counter.fetch_add(count); }

const Generator& default_generator() {
  static const auto* const generator = new Generator(0);
  return *generator;
}

void manual_seed(uint64_t seed) { default_generator().manual_seed(seed); }

Tensor rand(const Shape& shape, const TensorOptions& options, const Generator& generator) {
  return draw("rand", uniform, 1, shape, options, generator);
}

Tensor randn(const Shape& shape, const TensorOptions& options, const Generator& generator) {
  return draw("randn", normal, 2, shape, options, generator);
}

Tensor randperm(int64_t n, const TensorOptions& options, const Generator& generator) {
  if (n < 0) fail<InvalidArgument>("randperm", "n is ", n, "; it must be 0 or more");
  const DType dtype = options.dtype.value_or(DType::Int64);
  if (n > 1 && !(holds(dtype, n - 1) && holds(dtype, n - 2))) {
    fail<DTypeMismatch>("randperm", dtype, " cannot hold every number below ", n, "; use int64");
  }
  const Tensor host = empty({n}, {.dtype = DType::Int64});
  const std::span order(static_cast<int64_t*>(host.data()), n);
  std::iota(order.begin(), order.end(), 0);
  const auto draw_state = [&] {
    return asarray(
        {static_cast<int64_t>(generator.seed()), static_cast<int64_t>(generator.advance(n))});
  };
  const std::vector<int64_t> state = repeatable(draw_state).to_vector<int64_t>();
  const uint64_t key = state[0];
  const uint64_t first = state[1];
  for (size_t i = order.size(); i > 1; --i) {
    std::swap(order[i - 1], order[random_bits(key, first + i - 1) % i]);
  }
  return host.astype(dtype).to(options.device).set_requires_grad(options.requires_grad);
}

}  // namespace tenfuse
