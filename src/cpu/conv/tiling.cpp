#include "cpu/conv/tiling.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "cpu/hardware.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kLongestStrip = 128;
constexpr int64_t kShortestStrip = 16;
/// Runs of more channels are read no faster, and push the packed rows out of the first-level cache.
constexpr int64_t kMostBlockChunks = 16;

}  // namespace

ConvTiling::ConvTiling(const View& inputs, const Shape& filters, ConvAxis down, ConvAxis across,
                       const Shape& results, int64_t most_tasks)
    : images(inputs),
      rows(down),
      columns(across),
      row_taps(filters[2]),
      column_taps(filters[3]),
      group_channels(filters[4]),
      group_outputs(filters[1]),
      terms(row_taps * column_taps * group_channels),
      height(results[1]),
      width(results[2]),
      outputs(results[3]),
      kernels(conv_kernels(group_outputs)) {
  const int64_t budget = hardware().caches.level2 / 2;
  int64_t longest = kLongestStrip;
  while (longest > kShortestStrip && plan_lines(std::min(longest, width)) > budget) longest /= 2;
  pieces_ = ceil_div(width, longest);
  strip_pixels = ceil_div(width, pieces_);
  strips_ = results[0] * pieces_ * height;

  const int64_t chunk_bytes =
      plan_lines(strip_pixels) + (strip_pixels + terms) * kChunk * int64_t{sizeof(float)};
  const int64_t chunks = ceil_div(outputs, kChunk);
  const int64_t most_chunks = std::clamp<int64_t>(budget / chunk_bytes, 1, kMostBlockChunks);
  block_outputs = ceil_div(chunks, ceil_div(chunks, most_chunks)) * kChunk;
  blocks = ceil_div(outputs, block_outputs);

  // A split packs again the rows that it shares with the one before.
  const double worthwhile = cycles() / static_cast<double>(blocks * kCyclesPerShare);
  // For the weights' gradient, each also has sums of its own.
  constexpr int64_t kMostSums = 2 << 20;
  const int64_t most = std::min(
      {ceil_div(most_tasks, blocks), strips_ / row_taps, kMostSums / (terms * chunks * kChunk)});
  splits = static_cast<int64_t>(std::max(std::min(worthwhile, static_cast<double>(most)), 1.0));
}

int64_t ConvTiling::plan_lines(int64_t pixels) {
  const int64_t common = std::gcd(columns.stride, columns.dilation);
  shift = columns.dilation / common;
  phases = shift > pixels ? column_taps : std::min(columns.stride / common, column_taps);
  line_pixels = pixels + (ceil_div(column_taps, phases) - 1) * shift;
  const int64_t lanes = spreads() ? kChunk : ceil_div(kChunk, group_outputs);
  return row_taps * group_channels * phases * line_pixels * lanes * int64_t{sizeof(float)};
}

double ConvTiling::cycles() const {
  const double results = static_cast<double>(strips_ * strip_pixels) * static_cast<double>(outputs);
  return results * static_cast<double>(terms + 8) / kChunk;
}

}  // namespace tenfuse::cpu
