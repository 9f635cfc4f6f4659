#pragma once

// From the indices of windows and of their terms to places in the images.

#include "common/meta.cuh"
#include "conv/arguments.cuh"

using tenfuse::cuda::arguments::SmallDivisor;
using tenfuse::cuda::arguments::Windows;

struct Division {
  int quotient, remainder;
};

__forceinline__ Division divide(uint32 number, const SmallDivisor& divisor) {
  const int quotient =
      (uint32(uint64(number) * divisor.multiplier >> 32) + number) >> divisor.shift;
  return {quotient, int(number) - quotient * divisor.value};
}

// Where a window's first tap lies.
struct Corner {
  int image, y, x;
};

// Where a term of a patch lies, from its window's corner.
struct Tap {
  int y, x, channel;
};

__forceinline__ Corner corner_of(const Windows& windows, int window) {
  const auto [line, column] = divide(window, windows.columns.windows);
  const auto [image, row] = divide(line, windows.rows.windows);
  return {image, int(uint32(row) * windows.rows.stride - windows.rows.before),
          int(uint32(column) * windows.columns.stride - windows.columns.before)};
}

__forceinline__ Tap tap_of(const Windows& windows, int term) {
  const auto [tap, channel] = divide(term, windows.channels);
  const auto [row, column] = divide(tap, windows.columns.taps);
  return {int(uint32(row) * windows.rows.dilation), column * windows.columns.dilation, channel};
}

// Whether a position is not in the padding.
__forceinline__ bool is_inside(const tenfuse::cuda::arguments::WindowAxis& axis, uint32 position) {
  return position < uint32(axis.size);
}
