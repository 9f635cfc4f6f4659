#pragma once

#include <cstdint>
#include <memory>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// A seeded stream of random numbers. The values depend on the seed and on the sizes drawn so far,
/// not on the thread count; uniform ones are the same on every device. Copies share the stream.
class TENFUSE_API Generator {
 public:
  explicit Generator(uint64_t seed);

  /// Starts the stream of `seed` from its beginning.
  void manual_seed(uint64_t seed) const;
  uint64_t seed() const;
  /// Takes `count` counters from the stream, and returns the first.
  uint64_t advance(uint64_t count) const;

  /// For the library's own layers.
  struct State;
  State& state() const { return *state_; }

 private:
  std::shared_ptr<State> state_;
};

/// The stream that is used where none is given. Its seed starts as 0. Each child of `fork` gets
/// a stream of its own, which follows from the parent's state and the count of its earlier
/// children.
TENFUSE_API const Generator& default_generator();
/// Seeds the default generator.
TENFUSE_API void manual_seed(uint64_t seed);

/// Uniform in [0, 1).
TENFUSE_API Tensor rand(const Shape& shape, const TensorOptions& options = {},
                        const Generator& generator = default_generator());
/// Standard normal.
TENFUSE_API Tensor randn(const Shape& shape, const TensorOptions& options = {},
                         const Generator& generator = default_generator());
/// 0, ..., n - 1 in a random order; int64 by default.
TENFUSE_API Tensor randperm(int64_t n, const TensorOptions& options = {},
                            const Generator& generator = default_generator());

}  // namespace tenfuse
