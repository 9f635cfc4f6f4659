#pragma once

#include <cstdint>

#include "cuda/runtime/hardware.hpp"
#include "tenfuse/dtype.hpp"
#include "tenfuse/gemm_sku.hpp"

namespace tenfuse::cuda {

/// The kernels' `Pass` (attention/functions.cuh).
enum class AttentionPass : int16_t {
  Forward,
  QueryGradient,
  KeyValueGradient,
  KeyGradient,
  ValueGradient,
};

constexpr bool has_key_rows(AttentionPass pass) { return pass >= AttentionPass::KeyValueGradient; }

/// What decides the kernels. The batch and the number of keys do not, so they change no bit.
struct AttentionProblem {
  DType dtype = DType::BFloat16;
  int64_t width = 0;
  int64_t value_width = 0;
  int64_t queries = 0;
  int64_t group_size = 1;
  bool has_score_mod = false;
  bool has_mask_mod = false;
  bool has_dropout = false;
  bool aligned_results = true;
  /// Whether forward must treat few queries as it does many.
  bool batch_invariant = false;
};

/// The kernels' `Tiling`. Its bytes are a key.
struct AttentionTiling {
  AttentionPass pass = AttentionPass::Forward;
  /// attention/sm90.cuh rather than attention/sm80.cuh.
  int16_t is_sm90 = 0;
  /// The widths, rounded up to a step of an MMA along K.
  int16_t depth = 0;
  int16_t value_depth = 0;
  int16_t rows = 0;
  int16_t columns = 0;
  int16_t resident_stages = 1;
  int16_t first_stages = 2;
  int16_t second_stages = 2;
  /// For decoding: the rows are the queries of all of a group's heads, and the keys are split.
  int16_t folded = 0;
  int16_t aligned_results = 1;
  int16_t padding = 0;

  int threads() const { return 2 * rows + (is_sm90 ? 128 : 0); }
};

bool supports_attention(DType dtype, int64_t width, int64_t value_width);

/// The columns of a tile or a fragment for rows of `width`.
int padded_width(int64_t width);

/// Whether a thread has the registers for the gradients of a key and of its value at once.
bool fits_key_and_value_gradients(const AttentionProblem& problem);

AttentionTiling select_attention(const AttentionProblem& problem, AttentionPass pass,
                                 const Hardware& hardware, ArchSku ceiling);

int64_t shared_bytes(DType dtype, const AttentionTiling& tiling);

}  // namespace tenfuse::cuda
