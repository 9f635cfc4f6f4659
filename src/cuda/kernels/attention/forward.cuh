#pragma once

// Attention's forward pass, on the `Feed` and the MMAs of attention/sm90.cuh or attention/sm80.cuh.

#include "attention/merge.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "attention/store.cuh"

using Softmax = OnlineSoftmax<Element>;
using Output = Fragment<float, Tiling::kValueWidth>;

// Turns the products of queries and keys into weights. Returns the earlier weights' factors.
__forceinline__ PerRow<float> weigh(const Attention& attention, const ScoreStep& step,
                                    Softmax& softmax, Scores& scores) {
  if constexpr (ScoreMod::kPresent) {
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) scores[i] = step.modified(i, scores[i]).first;
  }
  step.hide(scores, -infinity());
  const PerRow<float> factors = softmax.update(scores, ScoreMod::kPresent ? 1 : attention.scale);
  if constexpr (Keep::kPresent) {
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) scores[i] = step.is_kept(i) ? scores[i] : 0;
  }
  scores.pin();
  return factors;
}

__forceinline__ void finish(const Attention& attention, const Tile& tile, const Softmax& softmax,
                            const Output& output) {
  const bool is_split = kFolded && attention.splits > 1;
  float* statistics = is_split ? attention.split_statistics : attention.statistics;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Row row = row_of_thread(attention, tile, r);
    const float total = softmax.total(r);
    const float factor = total == 0 ? 0 : attention.keep_scale * reciprocal_approximate(total);
    int64 index = (int64(tile.batch) * attention.heads + row.head) * attention.queries + row.index;
    if (is_split) {
      index = index * attention.splits + tile.split;
      float* target = attention.split_outputs + index * Tiling::kValueWidth + column_of_pair(0);
#pragma unroll
      for (int i = 2 * r; row.exists && i < Output::kSize; i += 4) {
        *reinterpret_cast<float2*>(target + Output::column(i)) = {output[i] * factor,
                                                                  output[i + 1] * factor};
      }
    } else {
      Element* target = row_of<Element>(attention.results[0], tile.batch, row.head, row.index);
      store_row<Tiling::kAlignedResults>(output, r, factor, row.exists ? target : nullptr,
                                         attention.value_width);
    }
    if (statistics != nullptr && row.exists && lane_id() % 4 == 0) {
      reinterpret_cast<float2*>(statistics)[index] = {softmax.largest[r], total};
    }
  }
}

// The order of the sum does not depend on which block that is.
__forceinline__ void merge_if_last(const Attention& attention, const Tile& tile, uint32& done) {
  constexpr int kCount = 8, kLanes = Tiling::kValueWidth / kCount;
  const uint32 first_head = tile.batch * attention.heads + tile.head * attention.group_size;
  ptx::fence_acq_rel_gpu();
  __syncthreads();
  if (threadIdx.x == 0) {
    const uint32 index =
        first_head / attention.group_size * attention.row_tiles + tile.first_row / kRows;
    done = atomicInc(attention.splits_done + index, attention.splits - 1);
  }
  __syncthreads();
  if (done != attention.splits - 1) return;
  ptx::fence_acq_rel_gpu();
  const int rows = min(attention.group_size * attention.queries - tile.first_row, kRows);
  for (int i = threadIdx.x; i < rows * kLanes; i += blockDim.x) {
    const uint32 query = first_head * attention.queries + tile.first_row + i / kLanes;
    merge_splits<kCount>(attention, query, largest_of_splits(attention, query, 0, 1),
                         i % kLanes * kCount, Tiling::kValueWidth);
  }
}

// With asynchronous MMAs, the values' MMA lags a step behind, so that it runs during the next
// step's softmax. That step may be the next tile's first.
template <class Feed>
__forceinline__ void attend_overlapped(const Attention& attention, const Functions& functions,
                                       Feed& feed) {
  feed.wait_for_residents();
  Tile tile = feed.tile();
  Step step = feed.wait_for_first();
  Softmax softmax;
  Output output = {};
  Scores scores;
  mma_transposed<Tiling::kDepth>(scores, feed.residents().first, feed.first_row(), feed.first());
  wait_for_mmas<0>(scores);
  feed.release_first();
  if (step.is_last) feed.release_residents();
  weigh(attention, {attention, functions, tile, step}, softmax, scores);
  auto weights = scores.as_operand<Element>();

  for (bool add = false;;) {
    const bool is_new = step.is_last;
    if (is_new && !feed.wait_for_residents()) {
      feed.wait_for_second();
      pin(output, weights);
      mma(output, weights, feed.second(), add);
      wait_for_mmas<0>(output);
      return finish(attention, tile, softmax, output);
    }
    step = feed.wait_for_first();
    feed.wait_for_second();
    pin(output, weights);
    mma_transposed<Tiling::kDepth>(scores, feed.residents().first, feed.first_row(), feed.first());
    mma(output, weights, feed.second(), add);
    wait_for_mmas<1>(scores);
    feed.release_first();
    if (is_new) {
      wait_for_mmas<0>(output);
      finish(attention, tile, softmax, output);
      tile = feed.tile();
      softmax = {};
    }
    if (step.is_last) feed.release_residents();
    const PerRow<float> factors =
        weigh(attention, {attention, functions, tile, step}, softmax, scores);
    wait_for_mmas<0>(output);
    feed.release_second();
    weights = scores.as_operand<Element>();
    output.scale_rows(factors);
    add = !is_new;
  }
}

template <class Feed>
__forceinline__ void attend_in_order(const Attention& attention, const Functions& functions,
                                     Feed& feed) {
  const Tile& tile = feed.tile();
  Softmax softmax;
  Output output = {};
  for (bool more = feed.has_steps() && feed.wait_for_residents(); more;) {
    const Step step = feed.wait_for_first();
    Scores scores;
    mma_transposed<Tiling::kDepth>(scores, feed.residents().first, feed.first_row(), feed.first());
    output.scale_rows(weigh(attention, {attention, functions, tile, step}, softmax, scores));
    mma(output, scores.as_operand<Element>(), feed.second());
    more = !step.is_last;
  }
  finish(attention, tile, softmax, output);
  if (kFolded && attention.splits_done != nullptr)
    merge_if_last(attention, tile, feed.spare_word());
}

__forceinline__ void attend(const Attention& attention, const Functions& functions, Feed& feed) {
  [&](auto& any) {
    if constexpr (Feed::kIsAsynchronous) {
      attend_overlapped(attention, functions, any);
    } else {
      attend_in_order(attention, functions, any);
    }
  }(feed);
}
