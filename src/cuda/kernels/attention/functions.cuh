#pragma once

// A call's score, mask and dropout programs, bound to their inputs. The host writes its
// `ScoreMod`, `MaskMod`, `Keep` and `Tiling` with these.

#include "attention/arguments.cuh"
#include "common/arguments.cuh"
#include "common/program.cuh"
#include "common/ptx.cuh"

using namespace tenfuse::cuda::arguments;

enum class Pass { Forward, QueryGradient, KeyValueGradient, KeyGradient, ValueGradient };

// Where a score is: `step` columns after the thread's first in its row. At a tile's edge, that may
// be past the last query or key.
template <bool kKeyRows>
struct ScoreIndex {
  int batch, head, row, first_column, step;
};

// What is known of a stride at compile time. A value that is the same along a row or a column of a
// fragment is then computed once for it.
enum class Stride { Zero, One, MinusOne, Any };

template <Stride kStride>
__forceinline__ int64 along(int index, int64 stride) {
  if constexpr (kStride == Stride::Any) return index * stride;
  return kStride == Stride::Zero ? 0 : kStride == Stride::One ? index : -index;
}

struct FromAccumulator {};

template <Stride kHead, Stride kQuery, Stride kKey>
struct FromView {
  static __forceinline__ int64 offset(const Strided& view, int batch, int head, int query,
                                      int key) {
    return along<kHead>(batch, view.batch) + along<kHead>(head, view.head) +
           along<kQuery>(query, view.row) + along<kKey>(key, view.column);
  }

  template <bool kKeyRows>
  static __forceinline__ int64 position(const Strided& view, const ScoreIndex<kKeyRows>& at) {
    const int column = at.first_column + at.step;
    return offset(view, at.batch, at.head, kKeyRows ? column : at.row, kKeyRows ? at.row : column);
  }

  // Past an edge, the nearest element. Only the step is left to compute for each score.
  template <class T, bool kKeyRows>
  static __forceinline__ T load(const Attention& attention, const Strided& view,
                                const ScoreIndex<kKeyRows>& at) {
    const int rows = kKeyRows ? attention.keys : attention.queries;
    const int columns = kKeyRows ? attention.queries : attention.keys;
    const ScoreIndex<kKeyRows> first = {at.batch, at.head, min(at.row, rows - 1), at.first_column};
    const char* row = ptx::opaque(view.data + position(view, first) * int64(sizeof(T)));
    const int step = min(at.step, columns - 1 - at.first_column);
    const int64 further = kKeyRows ? along<kQuery>(step, view.row) : along<kKey>(step, view.column);
    return *reinterpret_cast<const T*>(row + further * int64(sizeof(T)));
  }
};

template <class Program, class... Sources>
struct ScoreFunction {
  static constexpr bool kPresent = true;

  Array<Strided, Program::kInputs> views;
  typename Program::Scalars scalars;

  __forceinline__ auto operator()(const Attention& attention, const auto& at,
                                  float score = 0) const {
    typename Program::Inputs inputs;
    static_for<Program::kInputs>([&]<int kI>(Index<kI>) {
      using Source = typename Nth<kI, Sources...>::Type;
      using T = typename Program::template Input<kI>;
      if constexpr (kSame<Source, FromAccumulator>) {
        get<kI>(inputs) = score;
      } else if constexpr (kSame<T, Position>) {
        get<kI>(inputs) = Source::position(views[kI], at);
      } else {
        get<kI>(inputs) = widen(Source::template load<T>(attention, views[kI], at));
      }
    });
    return Program::run(inputs, scalars.items);
  }
};

// Stands for a function that the call does not have, in the room of one with no arguments.
struct NoFunction {
  static constexpr bool kPresent = false;

  Array<Strided, 0> views;
  Array<uint64, 0> scalars;

  __forceinline__ Tuple<float, float> operator()(const Attention&, const auto&,
                                                 float score = 1) const {
    return {score, {1}};
  }
};
