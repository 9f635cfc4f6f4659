#pragma once

// What the direct convolution and its filters' gradient share. The source defines `Element` and:
//
//   kRowTaps, kColumnTaps, kChannels   the filter of one output
//   kWidth, kLaneGroups                the outputs of a lane, and the groups that they belong to
//   kWindows, kStride                  a strip's windows; if several, there is no dilation in it
//   kWholeStrips                       whether those divide a row
//   kLoadWidth                         the channels that one load brings

#include "common/grid.cuh"
#include "common/pack.cuh"
#include "conv/windows.cuh"

using tenfuse::cuda::arguments::StridedArray;
using tenfuse::cuda::arguments::Strips;

using Sum = Compute<Element>;

constexpr int kBlockThreads = 256;
constexpr int kTerms = kRowTaps * kColumnTaps * kChannels;
// The pixels of an image's row that a strip's windows cover.
constexpr int kSpan = (kWindows - 1) * kStride + kColumnTaps;

template <int kCount, int kEach>
struct Channels {
  Pack<Element, kEach> packs[kCount / kEach] = {};

  __forceinline__ void load(const char* first, int64 step) {
#pragma unroll
    for (int i = 0; i < kCount; i += kEach) {
      packs[i / kEach] =
          load_pack<Element, kEach>(first + i * (kEach > 1 ? sizeof(Element) : step));
    }
  }
  __forceinline__ Sum operator[](int i) const { return packs[i / kEach][i % kEach]; }
};

struct Lane {
  int slot, index;
  // Its first output channel.
  int output;
  bool exists;

  __forceinline__ Lane(const Strips& strips, int block) {
    const Division thread = divide(threadIdx.x, strips.lanes);
    slot = thread.quotient;
    index = thread.remainder;
    output = (block * strips.lanes.value + index) * kWidth;
    exists = slot < strips.slots && output < strips.outputs;
  }
};

// Strips are counted down an image first, so that those of a block share its rows in the L1 cache.
struct Strip {
  int image, row, column;
  // Those from this one on are past the edge.
  int windows;

  __forceinline__ Strip(const Windows& all, const Strips& strips, int index) {
    const Division down = divide(index, all.rows.windows);
    const Division across = divide(down.quotient, strips.in_row);
    image = across.quotient;
    row = down.remainder;
    column = across.remainder * kWindows;
    windows = all.columns.windows.value - column;
  }

  __forceinline__ bool has(int window) const { return kWholeStrips || window < windows; }

  // The offset of a lane's part of the first result in an array of [N, rows, columns, outputs].
  template <class Stride>
  __forceinline__ int64 offset(const Stride* strides, const Lane& lane) const {
    return image * strides[0] + row * strides[1] + column * strides[2] + lane.output * strides[3];
  }
};

// What a lane's outputs read of one row of taps in a strip.
struct TapRow {
  Channels<kLaneGroups * kChannels, kLoadWidth> pixels[kSpan];

  __forceinline__ TapRow(const Windows& windows, const Strips& strips, const Lane& lane,
                         const Strip& strip, int tap) {
    const auto &rows = windows.rows, &columns = windows.columns;
    const int y = strip.row * rows.stride + tap * rows.dilation - rows.before;
    const int left = strip.column * columns.stride - columns.before;
    const int apart = kWindows > 1 ? 1 : columns.dilation;
    const int channel = divide(lane.output, strips.group_outputs).quotient * kChannels;
    const char* pixel = windows.images + strip.image * windows.image_step + y * rows.step +
                        left * columns.step + channel * windows.channel_step;
#pragma unroll
    for (int i = 0; i < kSpan; ++i, pixel += apart * columns.step) {
      if (is_inside(rows, y) && is_inside(columns, left + i * apart))
        pixels[i].load(pixel, windows.channel_step);
    }
  }

  __forceinline__ Sum at(int window, int tap, int channel, int output) const {
    return pixels[window * kStride + tap][output / (kWidth / kLaneGroups) * kChannels + channel];
  }
};
