// A task takes a run of tiles past the blocks of their keys, so that each block is packed once for
// all of them. A tile's sums do not depend on which others share its task.

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <limits>
#include <utility>

#include "cpu/attention/scores.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/operations.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kLongestRun = 8;
constexpr int64_t kTasksPerThread = 6;
/// A plane of one tile is too little to share, so each 512 of its keys are a task.
constexpr int64_t kSplitBlocks = 4;
constexpr float kNoScore = -std::numeric_limits<float>::infinity();

/// The kernel of `weights @ value`. For a GEMV it reads the values where they lie.
const MicroKernel& value_kernel(const Tiling& tiling) {
  const DType dtype = tiling.desc.value.dtype;
  return tiling.is_gemv && dtype != DType::Float32 ? row_micro_kernel(dtype) : tiling.kernel;
}

/// What a tile's keys have come to so far.
struct TileSums {
  RunningSoftmax softmax{};
  /// A row is undefined until it has a score.
  Accumulator output;

  TileSums() = default;
  TileSums(const Tiling& tiling, Arena& arena)
      : softmax{arena.take<float>(tiling.tile_rows), arena.take<float>(tiling.tile_rows)},
        output(value_kernel(tiling), {tiling.tile_rows, tiling.value_width}, arena) {}

  void start(int64_t rows) const {
    std::fill_n(softmax.max, rows, kNoScore);
    std::fill_n(softmax.sum, rows, 0.f);
  }

  /// Takes in the sums of later keys, and spoils them.
  void merge(const TileSums& later, int64_t rows) const {
    std::array<float, kAttentionBlock> factors, later_factors;
    for (int64_t row = 0; row < rows; ++row) {
      const float largest = std::max(softmax.max[row], later.softmax.max[row]);
      const float shift = largest == kNoScore ? 0 : largest;
      factors[row] = std::exp(softmax.max[row] - shift);
      later_factors[row] = std::exp(later.softmax.max[row] - shift);
      softmax.max[row] = largest;
      softmax.sum[row] =
          softmax.sum[row] * factors[row] + later.softmax.sum[row] * later_factors[row];
    }
    output.scale_rows(0, rows, factors.data());
    later.output.scale_rows(0, rows, later_factors.data());
    output.add(later.output, rows);
  }

  void finish(const AttentionDesc& desc, const QueryTile& tile) const {
    const auto keep_scale = static_cast<float>(desc.keep ? desc.keep_scale : 1);
    std::array<float, kAttentionBlock> factors;
    for (int64_t row = 0; row < tile.rows(); ++row) {
      factors[row] = softmax.sum[row] == 0 ? 0 : keep_scale / softmax.sum[row];
    }
    output.scale_rows(0, tile.rows(), factors.data());
    tile.for_each_head([&](int64_t head, int64_t row) {
      output.store(row, {tile.queries.size(), desc.output.shape[3]},
                   matrix_at(desc.output, tile.batch, head, tile.queries.begin));
      if (desc.statistics.storage == nullptr) return;
      const Matrix statistics = matrix_at(desc.statistics, tile.batch, head, tile.queries.begin);
      for (int64_t i = 0; i < tile.queries.size(); ++i) {
        statistics.row<float>(i)[0] = softmax.max[row + i];
        statistics.row<float>(i)[1] = softmax.sum[row + i];
      }
    });
  }
};

/// One task's work and buffers.
class ForwardRun {
 public:
  ForwardRun(const Tiling& tiling, int64_t longest_run, Arena& arena)
      : tiling_(tiling),
        kernel_(value_kernel(tiling)),
        loops_(attention_kernels(kernel_.a_dtype)),
        scores_(tiling, arena),
        value_room_(take_b(arena, kernel_, {kAttentionBlock, tiling.value_width})),
        factors_(arena.take<float>(kAttentionBlock)) {
    if (kernel_.a_dtype != DType::Float32) {
      narrow_weights_ = take_a(arena, kernel_, {tiling.tile_rows, kAttentionBlock});
    }
    for (int64_t i = 0; i < longest_run; ++i) {
      queries_[i] = take_a(arena, scores_.query_kernel(), {tiling.tile_rows, tiling.width});
      sums[i] = TileSums(tiling, arena);
    }
  }

  /// Leaves the tiles' results in `sums`.
  void attend(int64_t plane, Interval tiles, Interval blocks) {
    const KernelScope scope(kernel_);
    std::array<QueryTile, kLongestRun> run;
    for (int64_t i = 0; i < tiles.size(); ++i) {
      run[i] = tiling_.tile(plane, tiles.begin + i);
      pack_tile(scores_.query_kernel(), tiling_.desc.query, run[i], queries_[i]);
      sums[i].start(run[i].rows());
    }
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Interval keys = tiling_.keys(plane, block);
      bool is_loaded = false;
      for (int64_t i = 0; i < tiles.size(); ++i) {
        tiling_.for_each_band(run[i], block, keys, [&](const Band& band) {
          if (!std::exchange(is_loaded, true)) load_block(plane, keys);
          add_band(band, queries_[i], sums[i]);
        });
      }
    }
  }

  std::array<TileSums, kLongestRun> sums;

 private:
  void load_block(int64_t plane, Interval keys) {
    scores_.load_keys(plane, keys);
    const Matrix values = scores_.seen_rows(tiling_.desc.value);
    const Extent extent = {keys.size(), tiling_.value_width};
    values_ = tiling_.is_gemv ? Panels::readable(kernel_, values, extent, value_room_)
                              : Panels::packed(kernel_, values, extent, value_room_);
  }

  void add_band(const Band& band, const Matrix& queries, const TileSums& tile) {
    const Matrix scores = scores_.compute(band, queries);
    const Matrix& weights = kernel_.a_dtype == DType::Float32 ? scores : narrow_weights_;
    const RunningSoftmax softmax = {tile.softmax.max + band.first_row,
                                    tile.softmax.sum + band.first_row};
    loops_.update_softmax(scores, scores_.scale(), scores_.padded(band), softmax, weights,
                          factors_);
    if (tiling_.desc.keep) loops_.drop(weights, scores_.kept(band), band.extent());
    tile.output.scale_rows(band.first_row, band.tile.rows(), factors_);
    tile.output.add_outer_product(weights, values_, band.keys.size(), band.first_row,
                                  {band.tile.rows(), tiling_.value_width});
  }

  const Tiling& tiling_;
  const MicroKernel& kernel_;
  const AttentionKernels& loops_;
  Scores scores_;
  std::byte* value_room_;
  float* factors_;
  Matrix narrow_weights_;
  std::array<Matrix, kLongestRun> queries_;
  Panels values_;
};

void attend_in_runs(const Tiling& tiling) {
  const int64_t planes = tiling.planes(), tiles = tiling.tiles();
  const int workers = workers_for(tiling.cycles(), planes * tiles);
  const int64_t wanted = workers == 1 ? 1 : workers * kTasksPerThread;
  const int64_t longest = std::clamp<int64_t>(planes * tiles / wanted, 1, kLongestRun);
  const int64_t length = ceil_div(tiles, ceil_div(tiles, longest)), runs = ceil_div(tiles, length);
  const Scratch scratch(workers, arena_bytes<ForwardRun>(tiling, length));
  // The last queries see the most keys, so they go first, whichever thread is free.
  std::atomic<int64_t> taken = 0;
  parallel_for(planes * runs, workers, [&](int64_t /*task*/, int worker) {
    const int64_t task = taken.fetch_add(1, std::memory_order_relaxed);
    const int64_t plane = task % planes, first = (runs - 1 - task / planes) * length;
    const Interval run = {first, std::min(first + length, tiles)};
    Arena arena(scratch[worker]);
    ForwardRun forward(tiling, length, arena);
    forward.attend(plane, run, {0, tiling.blocks(plane)});
    for (int64_t i = 0; i < run.size(); ++i) {
      forward.sums[i].finish(tiling.desc, tiling.tile(plane, first + i));
    }
  });
}

/// `splits` serves the longest sequence. Each has only those that its own keys fill.
void attend_in_splits(const Tiling& tiling, int64_t splits) {
  const int64_t planes = tiling.planes();
  const Scratch partials(planes * splits, arena_bytes<TileSums>(tiling));
  const auto sums_of = [&](int64_t plane, int64_t split) {
    Arena arena(partials[plane * splits + split]);
    return TileSums(tiling, arena);
  };
  const int workers = workers_for(tiling.cycles(), planes * splits);
  const Scratch scratch(workers, arena_bytes<ForwardRun>(tiling, 1));
  parallel_for(planes * splits, workers, [&](int64_t task, int worker) {
    const int64_t plane = task / splits, first = task % splits * kSplitBlocks;
    if (first > 0 && first >= tiling.blocks(plane)) return;
    Arena arena(scratch[worker]);
    ForwardRun forward(tiling, 1, arena);
    forward.sums[0] = sums_of(plane, task % splits);
    forward.attend(plane, {0, 1}, {first, std::min(first + kSplitBlocks, tiling.blocks(plane))});
  });
  const auto cycles = static_cast<double>(planes * splits * tiling.tile_rows * tiling.value_width);
  parallel_for(planes, workers_for(cycles, planes), [&](int64_t plane, int /*worker*/) {
    const QueryTile tile = tiling.tile(plane, 0);
    const TileSums total = sums_of(plane, 0);
    for (int64_t split = 1; split * kSplitBlocks < tiling.blocks(plane); ++split) {
      total.merge(sums_of(plane, split), tile.rows());
    }
    total.finish(tiling.desc, tile);
  });
}

}  // namespace

bool supports(const AttentionDesc& desc) {
  const DType dtype = desc.query.dtype;
  return dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16;
}

void attention(const AttentionDesc& desc) {
  const Tiling tiling(desc);
  const int64_t splits = ceil_div(tiling.most_blocks(), kSplitBlocks);
  if (tiling.tiles() == 1 && splits > 1 && !tiling.is_batch_invariant)
    return attend_in_splits(tiling, splits);
  attend_in_runs(tiling);
}

}  // namespace tenfuse::cpu
