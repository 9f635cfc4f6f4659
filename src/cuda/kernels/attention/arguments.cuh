#pragma once

// The arguments of the attention kernels. The host includes this file too.

namespace tenfuse::cuda::arguments {

struct IndexFault;

// A view of [batch, heads, rows, columns], with strides in elements. An absent one has no data.
struct Strided {
  char* data;
  long long batch, head, row, column;
};

// An integer for each sequence.
struct PerSequence {
  const char* data;
  long long stride;
  bool is_int64;
};

// What backward needs of two neighbouring queries. A weight is 2^((score - shift) * log2(e) -
// offset), where `shift` is 0 unless the largest score is too large to fold into `offset`.
struct QueryTerms {
  float offset[2];
  float delta[2];
  float shift[2];
};

// The decoding kernel cuts the keys at the same places, whatever the batch. The first splits are
// short, so that few keys still keep many warps busy.
constexpr int kShortSplits = 16, kShortSplitKeys = 64, kSplitKeys = 256;

constexpr int first_key_of(int split) {
  return split <= kShortSplits ? split * kShortSplitKeys
                               : split * kSplitKeys - kShortSplits * (kSplitKeys - kShortSplitKeys);
}

constexpr int count_splits(int keys) {
  const int rest = keys - first_key_of(kShortSplits);
  return rest <= 0 ? (keys + kShortSplitKeys - 1) / kShortSplitKeys
                   : kShortSplits + (rest + kSplitKeys - 1) / kSplitKeys;
}

struct Attention {
  int heads, group_size, queries, keys, width, value_width;
  bool causal;
  float scale, keep_scale;

  // A block keeps a tile of the first two, and streams the others past it. In forward and for the
  // query's gradient they are the query, the output's gradient, the key and the value; for the
  // other gradients, the key, the value, the query and the output's gradient.
  Strided resident[2], streamed[2];
  // The output; the query's gradient; or the key's and the value's.
  Strided results[2];
  float* statistics;
  // [batch, heads, padded_queries / 2]
  QueryTerms* terms;
  int padded_queries;

  PerSequence kv_start, kv_length, q_offset;
  Strided blocks, seen;
  IndexFault* fault;
  const char* op;

  // Each head (or group) has `row_tiles * splits` tiles. They are numbered in sections of heads,
  // whose streamed operands fit the L2 together, and in each section from the longest down.
  unsigned tiles, row_tiles, splits, section_heads;
  // Of the `DynamicScheduler`.
  unsigned* tiles_taken;
  // With several splits: [batch, heads, queries, splits], and that many rows of the padded width.
  float* split_statistics;
  float* split_outputs;
  // If not null, the splits that are done of each tile: zeros at the launch, and again at its end.
  // The block that ends last then merges them.
  unsigned* splits_done;
};

struct PrepareArguments {
  int heads, queries, padded_queries, value_width;
  Strided output, grad, grad_lse;
  const float* statistics;
  QueryTerms* terms;
  // The counters of the kernels that follow, which this one zeroes.
  unsigned* counters;
};

struct RotateAndCache {
  // For the query, the key and the value.
  Strided sources[3], targets[3];
  int heads[3], widths[3];
  // The cosines and the sines.
  Strided tables[2];
  int rows, pairs_of_head, turning_pairs;
  bool interleaved;
  // With `starts`, `start` is their stride.
  const long long* starts;
  long long start, capacity;
  IndexFault* fault;
  const char* op;
};

// The lanes that prepare one query.
constexpr int kPrepareLanes = 8;
// The most kernels that follow.
constexpr int kBackwardPasses = 3;

}  // namespace tenfuse::cuda::arguments
