// A convolution as the ordinary GEMM, whose packing finds each patch in the images.

#include <algorithm>
#include <cstring>

#include "core/arithmetic.hpp"
#include "cpu/gemm/gemm.hpp"
#include "cpu/operations.hpp"
#include "cpu/planes.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kShortTapBytes = 64;

void fill_with_zeros(const Matrix& target, Extent extent) {
  if (target.has_dense_rows()) {
    for (int64_t row = 0; row < extent.rows; ++row)
      std::memset(target.at(row, 0).data, 0, extent.columns * target.column_step);
  } else if (extent.rows > 0) {
    std::byte zero[sizeof(double)] = {};
    copy_block({zero, target.dtype}, target, extent);
  }
}

class PatchLoader final : public Loader {
 public:
  explicit PatchLoader(const ImplicitGemmDesc& desc)
      : Loader(desc.patches_are_b, !desc.patches_are_b, 1),
        desc_(desc),
        view_(is_b ? desc.gemm.b : desc.gemm.a),
        images_(desc.images),
        size_(itemsize(images_.dtype)),
        height_(desc.patches[2]),
        width_(desc.patches[3]),
        column_taps_(desc.patches[5]),
        channels_(desc.patches[6]),
        windows_(desc.patches.range(1, 4).numel()),
        terms_(desc.patches.range(4, 7).numel()),
        are_taps_adjacent_(desc.columns.dilation * images_.strides[2] == channels_) {
    if (!are_taps_adjacent_ || channels_ * size_ > kShortTapBytes) return;
    const auto [stride, dilation, before] = desc.columns;
    const auto windows_before = [&, step = stride](int64_t position) {
      return std::min(ceil_div(std::max<int64_t>(position, 0), step), width_);
    };
    first_inner_ = windows_before(before);
    inner_end_ = windows_before(before + images_.shape[2] - (column_taps_ - 1) * dilation);
  }

  void load(int64_t plane, const Region& region, const Matrix& target) const override {
    if (!desc_.has_taps_last) return load_channels_last(plane, region, target);
    // The terms of one tap are `taps` apart.
    const int64_t taps = terms_ / channels_, end = region.column + region.extent.columns;
    for (int64_t term = region.column; term < std::min(region.column + taps, end); ++term) {
      Matrix spread = target.at(0, term - region.column);
      spread.column_step *= taps;
      const Extent extent = {region.extent.rows, ceil_div(end - term, taps)};
      load_channels_last(plane, {region.row, term % taps * channels_ + term / taps, extent},
                         spread);
    }
  }

 private:
  void load_channels_last(int64_t plane, const Region& region, const Matrix& target) const {
    const Planes planes = {view_.shape.size() - 2, view_.shape.size() - 1};
    const int64_t first = planes.offset(view_, plane) / terms_ + region.row;
    const int64_t group = first / windows_, line = first % windows_ / width_;
    int64_t image = line / height_, row = line % height_, column = first % width_;
    for (int64_t done = 0; done < region.extent.rows;) {
      const int64_t count = std::min(end_of_run(column) - column, region.extent.rows - done);
      load_line(images_.data() + (image * images_.strides[0] + group * channels_) * size_, row,
                {column, region.column, {count, region.extent.columns}}, target.at(done, 0));
      done += count;
      column += count;
      if (column < width_) continue;
      column = 0;
      if (++row == height_) {
        row = 0;
        ++image;
      }
    }
  }

  /// Where the windows end that are loaded with this one. If a tap is short, those that meet the
  /// padding at the sides are kept apart, so that the others can take whole rows of taps.
  int64_t end_of_run(int64_t column) const {
    return column < first_inner_ ? first_inner_ : column < inner_end_ ? inner_end_ : width_;
  }

  /// `part` has a row for each of some windows in one `row` of an image's results.
  void load_line(std::byte* image, int64_t row, const Region& part, const Matrix& target) const {
    const int64_t stride = desc_.columns.stride, dilation = desc_.columns.dilation;
    const int64_t count = part.extent.rows, end = part.column + part.extent.columns;
    const int64_t left = part.row * stride - desc_.columns.before,
                  row_terms = column_taps_ * channels_;
    const int64_t span = (count - 1) * stride, width = images_.shape[2];
    // Where no window meets the padding at the sides, a row of taps is one run.
    const bool joins =
        are_taps_adjacent_ && left >= 0 && left + span + (column_taps_ - 1) * dilation < width;
    const int64_t run = joins ? row_terms : channels_;
    int64_t row_tap = part.column / row_terms, place = part.column % row_terms;
    int64_t column_tap = place / run, skipped = place % run;
    for (int64_t term = part.column; term < end; skipped = 0) {
      const int64_t length = std::min(run - skipped, end - term);
      const int64_t y = row * desc_.rows.stride + row_tap * desc_.rows.dilation - desc_.rows.before;
      const int64_t x = left + column_tap * dilation;
      const auto windows_before = [&](int64_t edge) {
        return edge <= x ? 0 : edge > x + span ? count : ceil_div(edge - x, stride);
      };
      const bool is_inside = y >= 0 && y < images_.shape[1];
      const int64_t first = windows_before(0), last = is_inside ? windows_before(width) : first;
      const Matrix to = target.at(0, term - part.column);
      if (last > first) {
        const int64_t offset = y * images_.strides[1] + (x + first * stride) * images_.strides[2];
        copy_block({image + (offset + skipped) * size_, images_.dtype,
                    std::min(stride, width) * images_.strides[2] * size_, size_},
                   to.at(first, 0), {last - first, length});
      }
      fill_with_zeros(to, {first, length});
      fill_with_zeros(to.at(last, 0), {count - last, length});
      term += length;
      if (joins || ++column_tap == column_taps_) {
        column_tap = 0;
        ++row_tap;
      }
    }
  }

  const ImplicitGemmDesc& desc_;
  const View& view_;
  const View& images_;
  /// The height and the width are those of the results.
  int64_t size_, height_, width_, column_taps_, channels_, windows_, terms_;
  bool are_taps_adjacent_;
  int64_t first_inner_ = 0, inner_end_ = 0;
};

}  // namespace

void implicit_gemm(const ImplicitGemmDesc& desc) { gemm(desc.gemm, PatchLoader(desc)); }

}  // namespace tenfuse::cpu
