#pragma once

#include <array>
#include <atomic>

#include "tenfuse/ops/random.hpp"

namespace tenfuse {

struct Generator::State {
  std::atomic<uint64_t> seed;
  std::atomic<uint64_t> counter;
  /// The processes forked since it was seeded. Only the default generator counts them.
  std::atomic<uint64_t> forks;
};

/// The generator's key, and the first of `count` counters taken from it: two int64 on `device`.
/// Each replay of a captured step takes new ones.
Tensor take_counters(const Generator& generator, uint64_t count, Device device);
/// The same as two operands. They are numbers, which need no upload, unless the call may be
/// replayed.
std::array<Operand, 2> take_counter_operands(const Generator& generator, uint64_t count,
                                             Device device);

/// `dropout`, with a counter for each element from `state`, which `take_counters` gave.
Tensor dropout_with(const char* op, const Tensor& x, double p, const Tensor& state);

}  // namespace tenfuse
