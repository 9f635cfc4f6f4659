#pragma once

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "common/teams.cuh"

// Keys ascend as the result is to.
using Key = Conditional<sizeof(T) == 8, int64, int>;

constexpr Key kHighestKey = ~0ull >> (65 - 8 * sizeof(Key));

__forceinline__ Key key_of(T x, bool descending) {
  Key key = bit_cast<Key>(x);
  if constexpr (kIsFloating<T>) key = x != x ? kHighestKey : key < 0 ? -(key & kHighestKey) : key;
  return descending ? ~key : key;
}
