#pragma once

// What a kernel knows of a convolution's windows. The host includes this file too.

namespace tenfuse::cuda::arguments {

// Divides a number below 2^31 by `value`, with a multiplication and a shift.
struct SmallDivisor {
  int value;
  unsigned multiplier;
  int shift;
};

// The rows or the columns of the images, and a ConvAxis over them.
struct WindowAxis {
  // In bytes, from one position to the next.
  long long step;
  int size;
  int stride, dilation, before;
  SmallDivisor windows, taps;
};

// Images of [count, rows, columns, groups * channels].
struct Windows {
  char* images;
  // In bytes.
  long long image_step, channel_step;
  int count, groups;
  WindowAxis rows, columns;
  SmallDivisor channels;
  // Those of all the images.
  SmallDivisor windows;
};

// How the threads of a direct convolution share its results. A strip is a few windows of one row,
// and a lane a few neighbouring output channels. A block has `lanes` of each of `slots` strips.
struct Strips {
  int count, slots;
  SmallDivisor in_row, lanes;
  // The output channels: all, and those of a group.
  int outputs;
  SmallDivisor group_outputs;
};

// Strides are in bytes.
struct StridedArray {
  char* data;
  long long strides[5];
};

}  // namespace tenfuse::cuda::arguments
