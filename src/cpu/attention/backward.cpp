// Five GEMMs for each band of scores. dK and dV are summed as their transposes, so that a band's
// weights and gradients are operands as they lie.
//
// Every band adds to dQ along its tile and to dK and dV along its block, so two threads may share
// neither. Where there are few planes, each one's tiles and blocks are dealt into n hands, and the
// work takes n rounds: in round r, a task has hand h of the blocks and hand h + r of the tiles. The
// order of every sum then follows from the shape alone.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "core/layout.hpp"
#include "cpu/attention/scores.hpp"
#include "cpu/gemm/packing.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/operations.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kLongestBackwardRun = 4;
/// The tasks wanted in a round; and those for which it pays to pack a tile for a single block.
constexpr int64_t kWantedTasks = 32;
constexpr int64_t kLeastTasks = 16;

int64_t hands_for(const Tiling& tiling) {
  const int64_t planes = tiling.planes();
  const int64_t blocks = ceil_div(tiling.desc.key.shape[2], kAttentionBlock);
  int64_t hands = 1;
  while (planes * hands < kWantedTasks && 2 * hands <= tiling.tiles() &&
         2 * hands * (planes * hands < kLeastTasks ? 1 : 2) <= blocks) {
    hands *= 2;
  }
  return hands;
}

/// Deals back and forth, which gives each pair of hands an equal share of a causal triangle.
int64_t hand_of(int64_t index, int64_t hands) {
  return index / hands % 2 == 0 ? index % hands : hands - 1 - index % hands;
}

bool is_wanted(const View& gradient) { return gradient.storage != nullptr; }

struct TileGradient {
  QuerySummary* summaries = nullptr;
  Accumulator d_query;

  TileGradient() = default;
  TileGradient(const Tiling& tiling, Arena& arena)
      : summaries(arena.take<QuerySummary>(tiling.tile_rows)),
        d_query(tiling.kernel, {tiling.tile_rows, tiling.width}, arena) {}
};

/// Both are transposed.
struct BlockGradients {
  Accumulator d_key;
  Accumulator d_value;

  BlockGradients(const Tiling& tiling, Arena& arena)
      : d_key(tiling.kernel, {tiling.width, kAttentionBlock}, arena),
        d_value(tiling.kernel, {tiling.value_width, kAttentionBlock}, arena) {}
};

/// The float32 sums of some planes, each in a slot.
class Gradients {
 public:
  Gradients(const Tiling& tiling, int64_t slots)
      : tiling_(tiling),
        slot_blocks_(tiling.most_blocks()),
        tiles_(slots * tiling.tiles(), arena_bytes<TileGradient>(tiling)),
        blocks_(slots * slot_blocks_, arena_bytes<BlockGradients>(tiling)) {}

  TileGradient of_tile(int64_t slot, int64_t tile) const {
    Arena arena(tiles_[slot * tiling_.tiles() + tile]);
    return {tiling_, arena};
  }
  BlockGradients of_block(int64_t slot, int64_t block) const {
    Arena arena(blocks_[slot * slot_blocks_ + block]);
    return {tiling_, arena};
  }

 private:
  const Tiling& tiling_;
  int64_t slot_blocks_;
  Scratch tiles_;
  Scratch blocks_;
};

/// Some of a plane's tiles, against some of its blocks.
struct Task {
  int64_t plane = 0;
  int64_t slot = 0;
  std::vector<int64_t> tiles{};
  std::vector<int64_t> blocks{};
  /// Whether it is the first to add to their sums, and whether the last.
  bool starts = false;
  bool finishes = false;
};

/// One task's work and buffers.
class BackwardRun {
 public:
  BackwardRun(const Tiling& tiling, const AttentionBackwardDesc& desc, Arena& arena)
      : tiling_(tiling),
        desc_(desc),
        kernel_(tiling.kernel),
        loops_(attention_kernels(kernel_.a_dtype)),
        keep_scale_(static_cast<float>(desc.forward.keep ? desc.forward.keep_scale : 1)),
        scores_(tiling, arena),
        key_room_(take_b(arena, kernel_, {kAttentionBlock, tiling.width})),
        value_room_(take_b(arena, kernel_, {tiling.value_width, kAttentionBlock})),
        factors_(
            arena.take<float>(std::max({tiling.tile_rows, tiling.width, tiling.value_width}))) {
    const int64_t rows = tiling.tile_rows;
    d_weights_ = arena.take_matrix(DType::Float32, {round_up(rows, kChunk), kAttentionBlock});
    wide_grad_ = arena.take_matrix(DType::Float32, {1, tiling.value_width});
    wide_output_ = arena.take_matrix(DType::Float32, {1, tiling.value_width});
    if (kernel_.a_dtype != DType::Float32) {
      narrow_weights_ = take_a(arena, kernel_, {rows, kAttentionBlock});
      narrow_d_scores_ = take_a(arena, kernel_, {rows, kAttentionBlock});
      band_room_ = take_b(arena, kernel_, {rows, kAttentionBlock});
    }
    for (int64_t i = 0; i < std::min(kLongestBackwardRun, tiling.tiles()); ++i) {
      run_[i].queries = take_a(arena, scores_.query_kernel(), {rows, tiling.width});
      run_[i].grads = take_a(arena, kernel_, {rows, tiling.value_width});
      run_[i].transposed_queries = take_a(arena, kernel_, {tiling.width, rows});
      run_[i].transposed_grads = take_a(arena, kernel_, {tiling.value_width, rows});
    }
  }

  void run(const Task& task, const Gradients& gradients) {
    const KernelScope scope(kernel_);
    for (const int64_t block : task.blocks) {
      if (!task.starts) break;
      const BlockGradients sums = gradients.of_block(task.slot, block);
      sums.d_key.clear();
      sums.d_value.clear();
    }
    for (std::span<const int64_t> rest = task.tiles; !rest.empty();) {
      const std::span run =
          std::span(run_).first(std::min<size_t>(kLongestBackwardRun, rest.size()));
      for (LoadedTile& loaded : run) {
        loaded.tile = tiling_.tile(task.plane, rest.front());
        loaded.sums = gradients.of_tile(task.slot, rest.front());
        if (task.starts) start_tile(loaded);
        loaded.is_packed = false;
        rest = rest.subspan(1);
      }
      for (const int64_t block : task.blocks) {
        add_block(task.plane, block, run, gradients.of_block(task.slot, block));
      }
      for (const LoadedTile& loaded : run) {
        if (task.finishes && is_wanted(desc_.d_query)) finish_tile(loaded);
      }
    }
    for (const int64_t block : task.blocks) {
      if (task.finishes) finish_block(task.plane, block, gradients.of_block(task.slot, block));
    }
  }

 private:
  struct LoadedTile {
    QueryTile tile;
    TileGradient sums;
    bool is_packed = false;
    Matrix queries, grads, transposed_queries, transposed_grads;
  };

  void start_tile(const LoadedTile& loaded) const {
    const QueryTile& tile = loaded.tile;
    loaded.sums.d_query.clear();
    tile.for_each_head([&](int64_t head, int64_t row) {
      const auto rows_of = [&](const View& view) {
        return matrix_at(view, tile.batch, head, tile.queries.begin);
      };
      const Matrix statistics = rows_of(desc_.forward.statistics);
      const Matrix grads = rows_of(desc_.grad), outputs = rows_of(desc_.forward.output);
      for (int64_t i = 0; i < tile.queries.size(); ++i) {
        const float largest = statistics.row<float>(i)[0], sum = statistics.row<float>(i)[1];
        float delta = dot(grads.at(i, 0), outputs.at(i, 0));
        if (desc_.grad_lse.storage != nullptr) delta -= *rows_of(desc_.grad_lse).row<float>(i);
        loaded.sums.summaries[row + i] = {std::isfinite(largest) ? largest : 0,
                                          sum == 0 ? 0 : 1 / sum, delta};
      }
    });
  }

  float dot(const Matrix& grad, const Matrix& output) const {
    const auto widened = [&](const Matrix& row, const Matrix& room) {
      if (row.dtype == DType::Float32 && row.has_dense_rows()) return row.data;
      copy_block(row, room, {1, tiling_.value_width});
      return room.data;
    };
    float sum = 0;
    Tile tile{};
    tile.a = widened(grad, wide_grad_);
    tile.b = widened(output, wide_output_);
    tile.depth = tiling_.value_width;
    tile.result = reinterpret_cast<std::byte*>(&sum);
    dot_kernel_(tile);
    return sum;
  }

  void pack(const LoadedTile& loaded) const {
    const int64_t rows = loaded.tile.rows();
    pack_tile(scores_.query_kernel(), desc_.forward.query, loaded.tile, loaded.queries);
    pack_tile(kernel_, desc_.grad, loaded.tile, loaded.grads);
    pack_a(kernel_, loaded.queries.transposed(), {tiling_.width, rows}, loaded.transposed_queries);
    pack_a(kernel_, loaded.grads.transposed(), {tiling_.value_width, rows},
           loaded.transposed_grads);
    // A query with no key adds nothing to dK and dV, even if it or its gradient is NaN.
    const auto clear_column = [](const Matrix& matrix, int64_t column, int64_t height) {
      for (int64_t row = 0; row < height; ++row)
        std::memset(matrix.at(row, column).data, 0, matrix.column_step);
    };
    for (int64_t row = 0; row < rows; ++row) {
      if (loaded.sums.summaries[row].inverse_sum != 0) continue;
      clear_column(loaded.transposed_queries, row, tiling_.width);
      clear_column(loaded.transposed_grads, row, tiling_.value_width);
    }
  }

  void add_block(int64_t plane, int64_t block, std::span<LoadedTile> run,
                 const BlockGradients& sums) {
    const Interval keys = tiling_.keys(plane, block);
    bool is_loaded = false;
    for (LoadedTile& loaded : run) {
      tiling_.for_each_band(loaded.tile, block, keys, [&](const Band& band) {
        if (!std::exchange(is_loaded, true)) load_block(plane, keys);
        if (!std::exchange(loaded.is_packed, true)) pack(loaded);
        add_band(band, loaded, sums);
      });
    }
  }

  void load_block(int64_t plane, Interval keys) {
    scores_.load_keys(plane, keys);
    values_ = Panels::packed(kernel_, scores_.seen_rows(desc_.forward.value).transposed(),
                             {tiling_.value_width, keys.size()}, value_room_);
    if (!is_wanted(desc_.d_query)) return;
    keys_ = Panels::packed(kernel_, scores_.seen_rows(desc_.forward.key),
                           {keys.size(), tiling_.width}, key_room_);
  }

  void add_band(const Band& band, const LoadedTile& loaded, const BlockGradients& sums) {
    const Extent extent = band.extent(), padded = scores_.padded(band);
    const int64_t first = band.first_row;
    const Matrix scores = scores_.compute(band, loaded.queries);
    multiply(kernel_, loaded.grads.at(first, 0), values_, tiling_.value_width, d_weights_, extent);

    const bool is_narrow = kernel_.a_dtype != DType::Float32;
    const Matrix& weights = is_narrow ? narrow_weights_ : scores;
    const Matrix& d_scores = is_narrow ? narrow_d_scores_ : d_weights_;
    const Matrix* kept = desc_.forward.keep ? &scores_.kept(band) : nullptr;
    if (kept != nullptr) loops_.drop(d_weights_, *kept, extent);
    loops_.softmax_backward({scores, scores_.scale(), d_weights_, keep_scale_, scores_.slopes(),
                             loaded.sums.summaries + first},
                            padded, weights, d_scores);
    if (kept != nullptr) loops_.drop(weights, *kept, extent);

    if (is_wanted(desc_.d_value)) {
      sums.d_value.add_outer_product(loaded.transposed_grads.at(0, first),
                                     Panels::readable(kernel_, weights, padded, band_room_),
                                     extent.rows, 0, {tiling_.value_width, extent.columns});
    }
    if (is_wanted(desc_.d_key)) {
      sums.d_key.add_outer_product(loaded.transposed_queries.at(0, first),
                                   Panels::readable(kernel_, d_scores, padded, band_room_),
                                   extent.rows, 0, {tiling_.width, extent.columns});
    }
    if (is_wanted(desc_.d_query)) {
      loaded.sums.d_query.add_outer_product(d_scores, keys_, extent.columns, first,
                                            {extent.rows, tiling_.width});
    }
  }

  void finish_tile(const LoadedTile& loaded) const {
    const QueryTile& tile = loaded.tile;
    for (int64_t row = 0; row < tile.rows(); ++row) {
      const bool has_keys = loaded.sums.summaries[row].inverse_sum != 0;
      factors_[row] = has_keys ? static_cast<float>(desc_.forward.scale) : 0;
    }
    loaded.sums.d_query.scale_rows(0, tile.rows(), factors_);
    tile.for_each_head([&](int64_t head, int64_t row) {
      loaded.sums.d_query.store(row, {tile.queries.size(), tiling_.width},
                                matrix_at(desc_.d_query, tile.batch, head, tile.queries.begin));
    });
  }

  void finish_block(int64_t plane, int64_t block, const BlockGradients& sums) const {
    const Interval keys = tiling_.keys(plane, block);
    const auto store = [&](const Accumulator& sum, float factor, const View& target) {
      if (!is_wanted(target)) return;
      const int64_t width = target.shape[3];
      std::fill_n(factors_, width, factor);
      sum.scale_rows(0, width, factors_);
      sum.store(0, {width, keys.size()},
                matrix_at(target, plane / tiling_.groups, plane % tiling_.groups, keys.begin)
                    .transposed());
    };
    store(sums.d_key, static_cast<float>(desc_.forward.scale), desc_.d_key);
    store(sums.d_value, keep_scale_, desc_.d_value);
  }

  const Tiling& tiling_;
  const AttentionBackwardDesc& desc_;
  const MicroKernel& kernel_;
  const AttentionKernels& loops_;
  TileKernel dot_kernel_ = gemv_micro_kernel(DType::Float32).tile_kernel(1, 1);
  float keep_scale_;
  Scores scores_;
  std::byte* key_room_;
  std::byte* value_room_;
  float* factors_;
  std::byte* band_room_ = nullptr;
  Matrix d_weights_, narrow_weights_, narrow_d_scores_, wide_grad_, wide_output_;
  std::array<LoadedTile, kLongestBackwardRun> run_;
  /// The block's keys, and its values transposed.
  Panels keys_, values_;
};

/// Writes zeros for the keys that are in no block.
void clear_unread_keys(const Tiling& tiling, int64_t plane, const View& gradient) {
  if (!is_wanted(gradient)) return;
  const Matrix rows = matrix_at(gradient, plane / tiling.groups, plane % tiling.groups, 0);
  const Interval read = tiling.keys(plane);
  for (const Interval unread : {Interval{0, read.begin}, Interval{read.end, gradient.shape[2]}}) {
    for (int64_t key = unread.begin; key < unread.end; ++key) {
      std::memset(rows.row<std::byte>(key), 0, gradient.shape[3] * itemsize(gradient.dtype));
    }
  }
}

void run_rounds(const AttentionBackwardDesc& desc) {
  const Tiling tiling(desc.forward);
  const int64_t hands = hands_for(tiling), tasks = tiling.planes() * hands;
  const int workers = workers_for(2.5 * tiling.cycles() / static_cast<double>(hands), tasks);
  // With one hand a plane's sums end with its task, and the next can have their memory.
  const Gradients gradients(tiling, hands == 1 ? workers : tiling.planes());
  const Scratch scratch(workers, arena_bytes<BackwardRun>(tiling, desc));
  for (int64_t round = 0; round < hands; ++round) {
    parallel_for(tasks, workers, [&](int64_t index, int worker) {
      const int64_t plane = index / hands, hand = index % hands;
      Task task = {.plane = plane,
                   .slot = hands == 1 ? worker : plane,
                   .starts = round == 0,
                   .finishes = round == hands - 1};
      for (int64_t block = 0; block < tiling.blocks(plane); ++block) {
        if (hand_of(block, hands) == hand) task.blocks.push_back(block);
      }
      for (int64_t tile = 0; tile < tiling.tiles(); ++tile) {
        const int64_t dealt = hand_of(tile / tiling.head_tiles, hands) + tile % tiling.head_tiles;
        if (dealt % hands == (hand + round) % hands) task.tiles.push_back(tile);
      }
      if (task.starts && hand == 0) {
        clear_unread_keys(tiling, plane, desc.d_key);
        clear_unread_keys(tiling, plane, desc.d_value);
      }
      Arena arena(scratch[worker]);
      BackwardRun(tiling, desc, arena).run(task, gradients);
    });
  }
}

}  // namespace

void attention_backward(const AttentionBackwardDesc& desc) {
  if (!Tiling(desc.forward).has_few_rows) return run_rounds(desc);
  // Few rows' scores round differently under batch invariance, which may have been switched since
  // forward. Large scores need statistics of their very bits, so these are found again.
  const auto room_for = [](View& view) {
    auto storage = allocate_storage(Device{}, view.shape.numel() * itemsize(view.dtype));
    view = {storage.get(), 0, view.dtype, view.shape, contiguous_strides(view.shape)};
    return storage;
  };
  AttentionBackwardDesc again = desc;
  const std::array rooms = {room_for(again.forward.output), room_for(again.forward.statistics)};
  attention(again.forward);
  again.forward.output = desc.forward.output;
  run_rounds(again);
}

}  // namespace tenfuse::cpu
