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

// The decoding kernel cuts the keys into splits of this many, whatever the batch.
constexpr int kSplitKeys = 256;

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
  // With several splits: [batch, heads, queries, splits], and that many rows of `value_width`.
  float* split_statistics;
  float* split_outputs;
};

struct PrepareArguments {
  int heads, queries, padded_queries, value_width;
  Strided output, grad, grad_lse;
  const float* statistics;
  QueryTerms* terms;
  // The counters of the kernels that follow, which this one zeroes.
  unsigned* counters;
};

// The lanes that prepare one query.
constexpr int kPrepareLanes = 8;
// The most kernels that follow.
constexpr int kBackwardPasses = 3;

}  // namespace tenfuse::cuda::arguments
