#include "cuda/attention/select.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "cuda/kernels/attention/arguments.cuh"

namespace tenfuse::cuda {
namespace {

using enum AttentionPass;

constexpr int64_t kMaxWidth = 256;
// Up to this many queries, a warpgroup's 64 rows would be mostly padding.
constexpr int64_t kMaxDecodedQueries = 16;
// Of a thread's registers, the most that may hold sums and scores.
constexpr int kFragmentRegisters = 192;
// For barriers, and what the producer tells the consumers.
constexpr int64_t kControlBytes = 512;

bool is_decoding(const AttentionProblem& problem, AttentionPass pass) {
  return problem.queries <= kMaxDecodedQueries && !(problem.batch_invariant && pass == Forward);
}

int fragment_registers(const AttentionProblem& problem, AttentionPass pass, int columns) {
  const int first = padded_width(problem.width) / 2, second = padded_width(problem.value_width) / 2;
  switch (pass) {
    case Forward:
      // The weights of one step are operands while the scores of the next are made.
      return second + columns * 3 / 4;
    case QueryGradient:
    case KeyGradient:
      return first + columns;
    case ValueGradient:
      return second + columns / 2;
    case KeyValueGradient:
      break;
  }
  return first + second + columns;
}

// The most columns, up to `most`, that leave room for the work of the call's functions.
int16_t columns_in_registers(const AttentionProblem& problem, AttentionPass pass, int most) {
  const bool has_functions = problem.has_score_mod || problem.has_dropout;
  const auto fits = [&](int columns) {
    const int spare = has_functions && columns > 64 ? 32 : 0;
    return fragment_registers(problem, pass, columns) + spare <= kFragmentRegisters;
  };
  int columns = most;
  while (columns > 32 && !fits(columns)) columns /= 2;
  return static_cast<int16_t>(columns);
}

void shape_for_sm90(const AttentionProblem& problem, const Hardware& hardware,
                    AttentionTiling& tiling) {
  const auto fits = [&] {
    return shared_bytes(problem.dtype, tiling) <= hardware.shared_bytes_per_block;
  };
  tiling.is_sm90 = 1;
  tiling.rows = 128;
  tiling.columns = columns_in_registers(problem, tiling.pass, 128);
  while (!fits()) tiling.columns /= 2;
  // In order of worth. The tile that a step releases last holds up the producer first.
  int16_t& held_longest = tiling.pass == Forward ? tiling.second_stages : tiling.first_stages;
  int16_t& other = tiling.pass == Forward ? tiling.first_stages : tiling.second_stages;
  for (int16_t* stages : {&held_longest, &tiling.resident_stages, &other}) {
    ++*stages;
    if (!fits()) --*stages;
  }
}

void shape_for_sm80(const AttentionProblem& problem, const Hardware& hardware,
                    AttentionTiling& tiling) {
  const bool is_half = itemsize(problem.dtype) == 2;
  tiling.folded = tiling.pass == Forward && is_decoding(problem, tiling.pass);
  if (tiling.folded) {
    tiling.rows = problem.queries * problem.group_size <= 16 ? 16 : 64;
    tiling.columns = 32;
  } else {
    // Where a thread's sums leave room for only eight warps, they had better share their loads.
    const bool is_crowded = fragment_registers(problem, tiling.pass, 0) > 64;
    tiling.rows = is_half && is_crowded ? 128 : 64;
    tiling.columns = is_half ? columns_in_registers(problem, tiling.pass, 64) : 32;
  }
  while (shared_bytes(problem.dtype, tiling) > hardware.shared_bytes_per_block) {
    (tiling.rows > tiling.columns ? tiling.rows : tiling.columns) /= 2;
  }
}

}  // namespace

bool supports_attention(DType dtype, int64_t width, int64_t value_width) {
  return (dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16) &&
         std::max(width, value_width) <= kMaxWidth;
}

int padded_width(int64_t width) { return static_cast<int>(round_up(width, 32)); }

bool fits_key_and_value_gradients(const AttentionProblem& problem) {
  return fragment_registers(problem, KeyValueGradient, 32) <= kFragmentRegisters;
}

AttentionTiling select_attention(const AttentionProblem& problem, AttentionPass pass,
                                 const Hardware& hardware, ArchSku ceiling) {
  AttentionTiling tiling{.pass = pass,
                         .depth = static_cast<int16_t>(round_up(problem.width, 16)),
                         .value_depth = static_cast<int16_t>(round_up(problem.value_width, 16)),
                         .aligned_results = problem.aligned_results};
  // Backward must get forward's scores to the last bit. The two families' MMAs round alike.
  if (hardware.compute_capability == 90 && ceiling == ArchSku::Sm90a &&
      itemsize(problem.dtype) == 2 && !is_decoding(problem, pass)) {
    shape_for_sm90(problem, hardware, tiling);
  } else {
    shape_for_sm80(problem, hardware, tiling);
  }
  return tiling;
}

int64_t shared_bytes(DType dtype, const AttentionTiling& tiling) {
  // A `SwizzledTile` (common/tile.cuh).
  const auto tile = [&](int64_t lines, int64_t depth) {
    const int64_t line = padded_width(depth) * itemsize(dtype);
    return round_up(lines * (line < 128 ? line : round_up(line, 128)), 1024);
  };
  const bool two_residents = tiling.pass != Forward && tiling.pass != ValueGradient;
  const int64_t residents =
      tile(tiling.rows, tiling.depth) + (two_residents ? tile(tiling.rows, tiling.value_depth) : 0);
  const int64_t terms =
      (has_key_rows(tiling.pass) ? tiling.columns / 2 : 1) * int64_t{sizeof(arguments::QueryTerms)};
  return round_up(tiling.resident_stages * residents +
                      tiling.first_stages * (tile(tiling.columns, tiling.depth) + terms) +
                      tiling.second_stages * tile(tiling.columns, tiling.value_depth) +
                      kControlBytes,
                  1024);
}

}  // namespace tenfuse::cuda
