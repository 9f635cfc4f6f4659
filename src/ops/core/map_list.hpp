#pragma once

#include <vector>

#include "autograd/tape.hpp"
#include "ops/core/launch.hpp"

namespace tenfuse {

/// Collects maps, as of an optimizer's step over all parameters, and runs those of one formula
/// together. Nothing is recorded.
class MapList {
 public:
  explicit MapList(const char* op) : op_(op) {}

  /// As `write_map`, once `run` is called. `formula` must live until then.
  void add(const Formula& formula, Operands operands, autograd::TensorList targets);
  /// For a formula whose one result is a sum or a maximum along `ReduceAxis::Columns`: its totals
  /// over runs of the elements of `x`, which is operand 0, go to `totals`. That is a vector of
  /// `run_count(x)`. `numbers` are the other operands.
  void add_totals(const Formula& formula, const Tensor& x, Operands numbers, const Tensor& totals);
  static int64_t run_count(const Tensor& x);

  /// Maps whose memory overlaps, or is not contiguous, run one at a time.
  void run() const;

 private:
  struct Map {
    const Formula* formula;
    const Program* program;
    Shape shape;
    std::vector<Operand> operands;
    std::vector<Tensor> targets;
  };
  struct Batch;

  void run_alone(const Map& map) const;
  void run_together(const Batch& batch) const;

  const char* op_;
  std::vector<Map> maps_;
};

}  // namespace tenfuse
