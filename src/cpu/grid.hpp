#pragma once

#include <algorithm>

#include "core/arithmetic.hpp"
#include "cpu/matrix.hpp"

namespace tenfuse::cpu {

/// Numbers the tasks that cut a stack of equal matrices into cells.
class Grid {
 public:
  struct Task {
    int64_t plane;
    Region region;
  };

  Grid(int64_t planes, Extent whole, Extent cell)
      : planes_(planes),
        whole_(whole),
        cell_(cell),
        cells_{ceil_div(whole.rows, cell.rows), ceil_div(whole.columns, cell.columns)} {}

  int64_t size() const { return planes_ * cells_.rows * cells_.columns; }

  Task operator[](int64_t index) const {
    const int64_t row = index / cells_.columns % cells_.rows * cell_.rows;
    const int64_t column = index % cells_.columns * cell_.columns;
    const Extent extent = {std::min(cell_.rows, whole_.rows - row),
                           std::min(cell_.columns, whole_.columns - column)};
    return {index / cells_.columns / cells_.rows, {row, column, extent}};
  }

  /// The same tasks, with each plane's in the other order.
  Task down_columns(int64_t index) const {
    const int64_t place = index % (cells_.rows * cells_.columns);
    return (*this)[index - place + place % cells_.rows * cells_.columns + place / cells_.rows];
  }

 private:
  int64_t planes_;
  Extent whole_;
  Extent cell_;
  Extent cells_;
};

}  // namespace tenfuse::cpu
