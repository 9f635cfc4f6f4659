#pragma once

// A thread's scores in one step: where they are, which are visible, and what the call's functions
// make of them.

#include "attention/tiles.cuh"

using Scores = Fragment<float, kColumns>;

// One bit for each of a thread's scores.
using ScoreBits = Conditional<(Scores::kSize > 32), uint64, uint32>;

__forceinline__ Row row_of_thread(const Attention& attention, const Tile& tile, int row) {
  return tile.row(attention, threadIdx.x / kWarpSize * 16 + row_of_pair(row));
}

class ScoreStep {
 public:
  __forceinline__ ScoreStep(const Attention& attention, const Functions& functions,
                            const Tile& tile, const Step& step)
      : attention_(attention),
        functions_(functions),
        tile_(tile),
        step_(step),
        rows_{row_of_thread(attention, tile, 0), row_of_thread(attention, tile, 1)},
        first_column_(step.first + column_of_pair(0)) {}

  // The new score and, in backward, its slope. The product is rounded here, so that forward and
  // backward give the function the same number.
  __forceinline__ auto modified(int i, float product) const {
    return functions_.score_mod(attention_, index(i), __fmul_rn(product, attention_.scale));
  }

  __forceinline__ bool is_kept(int i) const {
    return functions_.keep(attention_, index(i)).first != 0;
  }

  // Calls `body(i, is_visible)` for each score. Only a step that is cut pays for the mask.
  template <class Body>
  __forceinline__ void for_each_if_cut(const Body& body) const {
    if (!step_.is_cut) return;
    // The visible columns of each row, counted from the thread's first.
    PerRow<int> low, high;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = rows_[row].index;
      low[row] = index - tile_.offset - first_column_;
      high[row] = (kKeyRows ? attention_.queries : min(tile_.end, index + tile_.offset + 1)) -
                  first_column_;
    }
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const int row = Scores::row(i);
      const int column = Scores::column(i);
      body(i, (!kKeyRows || column >= low[row]) & (column < high[row]) &
                  (functions_.mask_mod(attention_, index(i)).first != 0));
    }
  }

  __forceinline__ void hide(Scores& scores, float hidden) const {
    for_each_if_cut([&](int i, bool is_visible) { scores[i] = is_visible ? scores[i] : hidden; });
  }

 private:
  __forceinline__ ScoreIndex<kKeyRows> index(int i) const {
    const Row& row = rows_[Scores::row(i)];
    // Lets the compiler do arithmetic on indices in 32 bits.
    __builtin_assume(uint32(row.index) < 1 << 30);
    __builtin_assume(uint32(first_column_) < 1 << 30);
    return {tile_.batch, kKeyRows ? step_.head : row.head, row.index, first_column_,
            Scores::column(i)};
  }

  const Attention& attention_;
  const Functions& functions_;
  const Tile& tile_;
  const Step& step_;
  const PerRow<Row> rows_;
  const int first_column_;
};
