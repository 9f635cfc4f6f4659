#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "cpu/grid.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/lines.hpp"
#include "cpu/operations.hpp"
#include "cpu/scratch.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

/// A shorter line spends more time on its ends than on its elements.
constexpr int64_t kShortestRow = 64;
constexpr int64_t kMostSoftmaxTasks = 128;
/// Lines that would need a buffer of more elements are read twice instead, in pieces.
constexpr int64_t kLargestBuffer = 1 << 18;
constexpr int64_t kPieceElements = 4096;

/// A task's lines: one input going forward, and two going backward.
struct Lines {
  std::span<const Matrix> inputs;
  Matrix result;
  Extent extent;
};

/// Lines go to the kernel where they lie, or one at a time through buffers if they are strided.
void run_along(const SoftmaxKernels& kernels, const Lines& lines, std::byte* scratch,
               int64_t buffer_bytes) {
  const auto& [inputs, result, extent] = lines;
  if (result.has_dense_rows() && std::ranges::all_of(inputs, &Matrix::has_dense_rows)) {
    return kernels.along(result, {&inputs.front(), &inputs.back()}, extent, scratch);
  }
  const Extent one = {1, extent.columns};
  const Matrix buffers[] = {Matrix::dense(scratch + buffer_bytes, result.dtype, one.columns),
                            Matrix::dense(scratch + 2 * buffer_bytes, result.dtype, one.columns)};
  for (int64_t line = 0; line < extent.rows; ++line) {
    for (size_t i = 0; i < inputs.size(); ++i) copy_block(inputs[i].at(line, 0), buffers[i], one);
    kernels.along(buffers[0], {&buffers[0], &buffers[1]}, one, scratch);
    copy_block(buffers[0], result.at(line, 0), one);
  }
}

/// Lines become the columns of a tile, `width` at a time.
void run_across(const SoftmaxKernels& kernels, const Lines& lines, int64_t width,
                std::byte* scratch, int64_t buffer_bytes) {
  const DType type = compute_type(lines.result.dtype);
  for_each_piece({.extent = lines.extent}, {width, lines.extent.columns}, [&](const Region& piece) {
    const Extent extent = piece.extent.transposed();
    const Extent padded = {extent.rows, round_up(extent.columns, kChunk)};
    const Matrix tiles[] = {Matrix::dense(scratch, type, padded.columns),
                            Matrix::dense(scratch + buffer_bytes, type, padded.columns)};
    for (size_t i = 0; i < lines.inputs.size(); ++i) {
      if (padded.columns > extent.columns)
        std::memset(tiles[i].data, 0, padded.rows * tiles[i].row_step);
      copy_block(lines.inputs[i].at(piece).transposed(), tiles[i], extent);
    }
    kernels.down(tiles[0], {&tiles[0], &tiles[1]}, padded);
    copy_block(tiles[0], lines.result.at(piece).transposed(), extent);
  });
}

/// Up to `kChunk` long lines at a time go through buffers of `kPieceElements`.
void run_in_pieces(const SoftmaxKernels& kernels, const Lines& lines, int64_t width,
                   std::byte* scratch, int64_t buffer_bytes) {
  const DType type = compute_type(lines.result.dtype);
  const Extent limit = {width, kPieceElements / width};
  const Matrix buffers[] = {Matrix::dense(scratch, type, limit.columns),
                            Matrix::dense(scratch + buffer_bytes, type, limit.columns)};
  const auto load = [&](const Region& piece) {
    for (size_t i = 0; i < lines.inputs.size(); ++i) {
      copy_block(lines.inputs[i].at(piece), buffers[i], piece.extent);
    }
    return Arguments{&buffers[0], &buffers[1]};
  };
  for_each_piece({.extent = lines.extent}, {width, lines.extent.columns}, [&](const Region& band) {
    SoftmaxSummary summaries[kChunk];
    for_each_piece(band, limit, [&](const Region& piece) {
      kernels.summarize(load(piece), piece.extent, summaries);
    });
    for_each_piece(band, limit, [&](const Region& piece) {
      kernels.finish(load(piece), piece.extent, summaries);
      copy_block(buffers[0], lines.result.at(piece), piece.extent);
    });
  });
}

/// As many lines as fit the first-level cache, but enough to read memory in long runs.
int64_t tile_width(int64_t length, DType type) {
  const int64_t fitting = 8192 / (length * itemsize(type));
  const int64_t least = length <= 1024 ? 3 * kChunk : kChunk;
  return std::max(fitting / kChunk * kChunk, least);
}

void run(const SoftmaxKernels& kernels, std::span<const View* const> inputs, const View& result,
         double cycles_per_byte) {
  const Planes planes = planes_of_lines(result.shape);
  const int64_t plane_count = planes.count(result.shape);
  const Extent whole = planes.extent(result.shape);
  const DType type = compute_type(result.dtype);
  const bool across = goes_across(planes.matrix(result, 0), whole, kShortestRow);
  const int64_t width = across ? tile_width(whole.columns, type) : 1;

  const double line_cycles = cycles_per_byte * static_cast<double>(whole.columns * itemsize(type));
  const int64_t lines = std::max(static_cast<int64_t>(std::ceil(kCyclesPerHelper / line_cycles)),
                                 plane_count * whole.rows / kMostSoftmaxTasks);
  const Grid grid(plane_count, whole, {round_up(lines, width), whole.columns});
  const int workers =
      workers_for(line_cycles * static_cast<double>(plane_count * whole.rows), grid.size());
  const bool is_long = whole.columns > kLargestBuffer / width;
  const int64_t buffer_bytes =
      (is_long ? kPieceElements : round_up(width * whole.columns, kSoftmaxPadding)) *
      itemsize(type);
  const Scratch scratch(workers, (std::ssize(inputs) + (across ? 0 : 1)) * buffer_bytes);

  parallel_for(grid.size(), workers, [&](int64_t index, int worker) {
    const Grid::Task task = grid[index];
    const auto part = [&](const View& view) {
      return planes.matrix(view, task.plane).at(task.region);
    };
    const Matrix sources[] = {part(*inputs.front()), part(*inputs.back())};
    const Lines work = {{sources, inputs.size()}, part(result), task.region.extent};
    if (is_long) return run_in_pieces(kernels, work, width, scratch[worker], buffer_bytes);
    if (across) return run_across(kernels, work, width, scratch[worker], buffer_bytes);
    run_along(kernels, work, scratch[worker], buffer_bytes);
  });
}

}  // namespace

void softmax(const SoftmaxDesc& desc) {
  const View* inputs[] = {&desc.input};
  run(softmax_kernels(desc.input.dtype, false, desc.log), inputs, desc.output, 0.35);
}

void softmax_backward(const SoftmaxBackwardDesc& desc) {
  const View* inputs[] = {&desc.grad, &desc.output};
  run(softmax_kernels(desc.grad.dtype, true, desc.log), inputs, desc.result, 0.25);
}

}  // namespace tenfuse::cpu
