#pragma once

// Checks of a backend's attention kernels, for the tests that choose shapes to reach each of its
// variants. They call the seam, and compile programs, so they need `tenfuse_internal`.

#include <vector>

#include "support/assertions.hpp"

namespace tenfuse::test {

/// Keys and values that the contract says have no effect hold NaN.
struct AttentionCase {
  enum class Mask : uint8_t { None, Unclassed, Classed };

  DType dtype = DType::Float32;
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t groups = 1;
  int64_t queries = 1;
  int64_t keys = 1;
  int64_t width = 16;
  int64_t value_width = width;
  bool causal = false;
  /// Each is empty, or has a number for each sequence.
  std::vector<double> kv_start{};
  std::vector<double> kv_length{};
  std::vector<double> q_offset{};
  /// A soft cap, a bias from a tensor, and a slope along the positions.
  bool score_mod = false;
  /// Blocks that are empty, full and cut, differently for each head, with keys that no query sees
  /// and a query that sees none.
  Mask mask = Mask::None;
  bool dropout = false;
  bool grad_lse = false;
  /// Of the query, key, value and gradient.
  Layout layout = Layout::Dense;
  /// The deviation of queries and keys.
  double deviation = 1;
};

/// The output, the statistics, dQ, dK and dV.
std::vector<Tensor> run_attention(const AttentionCase& problem, Device device);

/// All five match a float64 reference, within a few roundings of each sum's terms.
AssertionResult attention_matches(const AttentionCase& problem, Device device = {});
/// With a deviation of 1e6, each query takes one value whole: dV is exact, and dQ and dK finite.
AssertionResult huge_scores_are_exact(AttentionCase problem, Device device = {});

}  // namespace tenfuse::test
