#pragma once

#include "tenfuse/ops/random.hpp"

namespace tenfuse {

/// The generator's key, and the first of `count` counters taken from it: two int64 on `device`.
/// Each replay of a captured step takes new ones.
Tensor take_counters(const Generator& generator, uint64_t count, Device device);

/// `dropout`, with a counter for each element from `state`, which `take_counters` gave.
Tensor dropout_with(const char* op, const Tensor& x, double p, const Tensor& state);

}  // namespace tenfuse
