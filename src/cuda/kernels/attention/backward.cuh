#pragma once

// A pass of attention's backward, on the `Feed` and the MMAs of attention/sm90.cuh or
// attention/sm80.cuh. Whether the rows are queries or keys, the first resident and streamed tiles
// give the scores, and the second ones the gradient of the weights.

#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "attention/store.cuh"

// The gradient of the query or of the key, and that of the value.
constexpr bool kOfFirst = kPass != Pass::ValueGradient;
constexpr bool kOfSecond = kPass == Pass::KeyValueGradient || kPass == Pass::ValueGradient;

// The `QueryTerms` of each of a thread's scores, where the rows are queries.
class TermsOfRows {
 public:
  __forceinline__ TermsOfRows(const Attention& attention, const Tile& tile) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Row row = row_of_thread(attention, tile, r);
      const QueryTerms& terms = *terms_of(attention, tile.batch, row.head, row.index);
      offset_[r] = terms.offset[row.index % 2];
      delta_[r] = terms.delta[row.index % 2];
      shift_[r] = terms.shift[row.index % 2];
    }
  }

  __forceinline__ const TermsOfRows& in(const Feed&) const { return *this; }
  __forceinline__ float offset(int i) const { return offset_[Scores::row(i)]; }
  __forceinline__ float delta(int i) const { return delta_[Scores::row(i)]; }
  __forceinline__ float shift(int i) const { return shift_[Scores::row(i)]; }
  __forceinline__ bool has_shift() const { return shift_[0] != 0 || shift_[1] != 0; }

 private:
  PerRow<float> offset_, delta_, shift_;
};

// The same where the columns are queries, whose terms come with each step.
class TermsOfColumns {
 public:
  __forceinline__ TermsOfColumns(const Attention&, const Tile&) {}

  __forceinline__ const TermsOfColumns& in(const Feed& feed) {
    terms_ = feed.terms().items;
    return *this;
  }
  __forceinline__ float offset(int i) const { return of_pair(pair(i).offset, i); }
  __forceinline__ float delta(int i) const { return of_pair(pair(i).delta, i); }
  __forceinline__ float shift(int i) const { return of_pair(pair(i).shift, i); }

  __forceinline__ bool has_shift() const {
    bool found = false;
#pragma unroll
    for (int first = 0; first < kColumns / 2; first += kWarpSize) {
      const float* shift = terms_[first + lane_id() % (kColumns / 2)].shift;
      found |= of_pair(shift, 0) != 0 | of_pair(shift, 1) != 0;
    }
    return __ballot_sync(~0u, found) != 0;
  }

 private:
  __forceinline__ const QueryTerms& pair(int i) const { return terms_[i / 4 * 4 + lane_id() % 4]; }

  static __forceinline__ float of_pair(const float* pair, int i) {
    const float2 both = *reinterpret_cast<const float2*>(pair);
    return i % 2 == 0 ? both.x : both.y;
  }

  const QueryTerms* terms_ = nullptr;
};

using Terms = Conditional<kKeyRows, TermsOfColumns, TermsOfRows>;

// Turns products into weights. With a `score_mod` that waits for `differentiate`, since the slopes
// would need registers in between; the hidden scores are returned instead.
__forceinline__ ScoreBits weigh(const Attention& attention, const ScoreStep& step,
                                const Terms& terms, Scores& scores) {
  ScoreBits hidden = 0;
  if constexpr (ScoreMod::kPresent) {
    step.for_each_if_cut([&](int i, bool is_visible) { hidden |= ScoreBits(!is_visible) << i; });
  } else {
    float slope = attention.scale * float(kLog2E);
    if (!kIsHalf<Element> || terms.has_shift()) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        scores[i] = __fmul_rn(scores[i], attention.scale) - terms.shift(i);
      }
      slope = kLog2E;
    }
    step.hide(scores, -infinity());
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      scores[i] = exp2_approximate(fmaf(scores[i], slope, -terms.offset(i)));
    }
    scores.pin();
  }
  return hidden;
}

// Leaves the weights that dropout keeps in `scores`, and turns their gradients into the scores'.
__forceinline__ void differentiate(const Attention& attention, const ScoreStep& step,
                                   const Terms& terms, ScoreBits hidden, Scores& scores,
                                   Scores& grads) {
#pragma unroll
  for (int i = 0; i < Scores::kSize; ++i) {
    float weight = scores[i];
    float sloped = weight;
    if constexpr (ScoreMod::kPresent) {
      auto modified = step.modified(i, scores[i]);
      weight = exp2_approximate(
          fmaf(__fsub_rn(get<0>(modified), terms.shift(i)), float(kLog2E), -terms.offset(i)));
      weight = (hidden >> i & 1) != 0 ? 0 : weight;
      // The slope may be NaN where the score is hidden or -inf.
      sloped = weight == 0 ? 0 : weight * get<1>(modified);
    }
    if constexpr (Keep::kPresent) {
      const bool is_kept = step.is_kept(i);
      weight = is_kept ? weight : 0;
      grads[i] = is_kept ? grads[i] * attention.keep_scale : 0;
    }
    scores[i] = weight;
    grads[i] = sloped * (grads[i] - terms.delta(i));
  }
}

template <int kWidth>
__forceinline__ void finish(const Attention& attention, const Tile& tile, const Terms& terms,
                            const Fragment<float, kWidth>& sums, const Strided& result, int width,
                            float factor) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Row row = row_of_thread(attention, tile, r);
    Element* target = row_of<Element>(result, tile.batch, row.head, row.index);
    const bool counts =
        kKeyRows ? tile.counts(attention, row.head, row.index) : terms.offset(2 * r) != infinity();
    store_row<Tiling::kAlignedResults>(sums, r, counts ? factor : 0, row.exists ? target : nullptr,
                                       width);
  }
}

template <class Feed>
__forceinline__ void attend_tile(const Attention& attention, const Functions& functions,
                                 Feed& feed) {
  const Tile tile = feed.tile();
  Terms tile_terms(attention, tile);
  Fragment<float, Tiling::kWidth> first_sums = {};
  Fragment<float, Tiling::kValueWidth> second_sums = {};
  for (bool more = true; more;) {
    const Step step = feed.wait_for_first();
    const ScoreStep score_step(attention, functions, tile, step);
    const Terms& terms = tile_terms.in(feed);
    Scores scores, grads;
    feed.wait_for_second();
    mma_transposed<Tiling::kDepth>(scores, feed.residents().first, feed.first_row(), feed.first());
    if constexpr (kOfFirst) {
      mma_transposed<Tiling::kValueDepth>(grads, feed.residents().second, feed.first_row(),
                                          feed.second());
    } else {
      grads = {};
    }
    wait_for_mmas<kOfFirst>(scores);
    const ScoreBits hidden = weigh(attention, score_step, terms, scores);
    wait_for_mmas<0>(grads);
    if (step.is_last) feed.release_residents();
    if constexpr (!kOfSecond) feed.release_second();
    differentiate(attention, score_step, terms, hidden, scores, grads);

    auto weights = scores.as_operand<Element>();
    auto score_grads = grads.as_operand<Element>();
    if constexpr (kOfSecond) pin(second_sums, weights);
    if constexpr (kOfFirst) pin(first_sums, score_grads);
    if constexpr (kOfSecond) mma(second_sums, weights, feed.second());
    if constexpr (kOfFirst) mma(first_sums, score_grads, feed.first());
    if constexpr (kOfSecond) {
      wait_for_mmas<0>(second_sums);
      feed.release_second();
    }
    if constexpr (kOfFirst) wait_for_mmas<0>(first_sums);
    feed.release_first();
    more = !step.is_last;
  }
  if constexpr (kOfFirst) {
    finish(attention, tile, tile_terms, first_sums, attention.results[0], attention.width,
           attention.scale);
  }
  if constexpr (kOfSecond) {
    finish(attention, tile, tile_terms, second_sums, attention.results[1], attention.value_width,
           attention.keep_scale);
  }
  __syncwarp();
}

__forceinline__ void attend(const Attention& attention, const Functions& functions, Feed& feed) {
  while (feed.wait_for_residents()) attend_tile(attention, functions, feed);
}
