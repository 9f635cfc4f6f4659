#pragma once

// The arguments that convolution and pooling share.

#include <cstdint>
#include <initializer_list>

#include "tenfuse/shape.hpp"

namespace tenfuse {

/// One number for every spatial axis, or one for each: `3` or `{2, 3}`.
struct PerAxis {
  PerAxis() = default;
  PerAxis(int64_t all) : values{all} {}
  PerAxis(std::initializer_list<int64_t> each) : values(each) {}
  PerAxis(const Shape& each) : values(each) {}

  Shape values;
};

/// How far windows may reach past the edges of each spatial axis.
struct WindowPadding {
  /// The same on both sides.
  WindowPadding(int64_t all) : before(all), after(all) {}
  WindowPadding(std::initializer_list<int64_t> each) : before(each), after(each) {}

  /// `sides({top, left}, {bottom, right})`.
  static WindowPadding sides(const PerAxis& before, const PerAxis& after) {
    WindowPadding padding = 0;
    padding.before = before;
    padding.after = after;
    return padding;
  }
  /// None.
  static WindowPadding valid() { return 0; }
  /// As much as gives `ceil(size / stride)` windows. An odd element goes after.
  static WindowPadding same() {
    WindowPadding padding = 0;
    padding.is_same = true;
    return padding;
  }

  PerAxis before;
  PerAxis after;
  bool is_same = false;
};

}  // namespace tenfuse
