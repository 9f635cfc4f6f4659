// A convolution as the ordinary GEMM, whose packing finds each patch in the images.

#include <algorithm>
#include <cstring>

#include "core/arithmetic.hpp"
#include "cpu/gemm/gemm.hpp"
#include "cpu/operations.hpp"
#include "cpu/planes.hpp"

namespace tenfuse::cpu {
namespace {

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
        are_taps_adjacent_(desc.columns.dilation * images_.strides[2] == channels_) {}

  void load(int64_t plane, const Region& region, const Matrix& target) const override {
    const Planes planes = {view_.shape.size() - 2, view_.shape.size() - 1};
    const int64_t first = planes.offset(view_, plane) / terms_ + region.row;
    const int64_t group = first / windows_, line = first % windows_ / width_;
    int64_t image = line / height_, row = line % height_, column = first % width_;
    for (int64_t done = 0; done < region.extent.rows; column = 0) {
      const int64_t count = std::min(width_ - column, region.extent.rows - done);
      load_line(images_.data() + (image * images_.strides[0] + group * channels_) * size_, row,
                {column, region.column, {count, region.extent.columns}}, target.at(done, 0));
      done += count;
      if (++row == height_) {
        row = 0;
        ++image;
      }
    }
  }

 private:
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
      for (int64_t i = 0; i < count; ++i) {
        if (i < first || i >= last) std::memset(to.at(i, 0).data, 0, length * to.column_step);
      }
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
};

}  // namespace

void implicit_gemm(const ImplicitGemmDesc& desc) { gemm(desc.gemm, PatchLoader(desc)); }

}  // namespace tenfuse::cpu
