#include "cpu/attention/scores.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "cpu/gemm/packing.hpp"
#include "cpu/interpreter.hpp"

namespace tenfuse::cpu {
namespace {

constexpr Planes kScorePlanes = {.row_axis = 2, .column_axis = 3};
/// How far ahead of the dot products the keys are fetched.
constexpr int64_t kKeysAhead = 16;

}  // namespace

void pack_tile(const MicroKernel& kernel, const View& view, const QueryTile& tile,
               const Matrix& target) {
  tile.for_each_head([&](int64_t head, int64_t row) {
    pack_a(kernel, matrix_at(view, tile.batch, head, tile.queries.begin),
           {tile.queries.size(), view.shape[3]}, target.at(row, 0));
  });
}

Scores::Scores(const Tiling& tiling, Arena& arena)
    : tiling_(tiling),
      desc_(tiling.desc),
      query_kernel_(tiling.is_gemv ? gemv_micro_kernel(DType::Float32) : tiling.kernel),
      loops_(attention_kernels(DType::Float32)) {
  const int64_t row_bytes = std::max(tiling.width, tiling.value_width) * itemsize(desc_.key.dtype);
  key_room_ = tiling.is_gemv ? arena.take(kAttentionBlock * row_bytes)
                             : take_b(arena, tiling.kernel, {tiling.width, kAttentionBlock});
  seen_room_ = arena.take(desc_.mask_mod ? kAttentionBlock * row_bytes : 0);
  const Extent block = {round_up(tiling.tile_rows, kChunk), kAttentionBlock};
  products_ = arena.take_matrix(DType::Float32, block);
  if (desc_.mask_mod || desc_.keep) mask_ = arena.take_matrix(DType::Bool, block);
  if (!desc_.score_mod) return;
  modified_ = arena.take_matrix(DType::Float32, block);
  if (desc_.score_mod->program.outputs().size() > 1) {
    slopes_ = arena.take_matrix(DType::Float32, block);
  }
}

void Scores::load_keys(int64_t plane, Interval keys) {
  plane_ = plane;
  keys_ = keys;
  key_rows_ = matrix_at(desc_.key, plane / tiling_.groups, plane % tiling_.groups, keys.begin);
  if (!tiling_.is_gemv) {
    key_panels_ = Panels::packed(tiling_.kernel, key_rows_.transposed(),
                                 {tiling_.width, keys.size()}, key_room_);
  } else if (!key_rows_.has_dense_rows()) {
    const Matrix dense = Matrix::dense(key_room_, key_rows_.dtype, tiling_.width);
    copy_block(key_rows_, dense, {keys.size(), tiling_.width});
    key_rows_ = dense;
  }
}

Matrix Scores::seen_rows(const View& view) {
  const int64_t batch = plane_ / tiling_.groups, group = plane_ % tiling_.groups;
  Matrix rows = matrix_at(view, batch, group, keys_.begin);
  if (!desc_.mask_mod) return rows;
  const Matrix seen = matrix_at(desc_.seen, batch, group, keys_.begin);
  for (int64_t key = 0; key < keys_.size(); ++key) {
    if (*seen.row<uint8_t>(key) != 0) continue;
    if (rows.data != seen_room_) {
      const Matrix copy = Matrix::dense(seen_room_, view.dtype, view.shape[3]);
      copy_block(rows, copy, {keys_.size(), view.shape[3]});
      rows = copy;
    }
    std::memset(rows.row<std::byte>(key), 0, rows.row_step);
  }
  return rows;
}

float Scores::scale() const {
  // A scale of 0 would turn -inf into NaN.
  return desc_.score_mod
             ? 1
             : std::max(static_cast<float>(desc_.scale), std::numeric_limits<float>::min());
}

Extent Scores::padded(const Band& band) const {
  const MicroKernel& kernel = tiling_.kernel;
  return {band.tile.rows(),
          round_up(band.keys.size(), std::max(kChunk, kernel.granule * kernel.group))};
}

Matrix Scores::compute(const Band& band, const Matrix& queries) {
  const Matrix rows = queries.at(band.first_row, 0);
  if (tiling_.is_gemv) {
    multiply_by_dots(rows, band.extent());
  } else {
    multiply(tiling_.kernel, rows, key_panels_, tiling_.width, products_, band.extent());
  }
  const Matrix scores = desc_.score_mod ? modified_ : products_;
  if (desc_.score_mod) {
    std::array<float, kAttentionBlock> factors;
    factors.fill(static_cast<float>(desc_.scale));
    loops_.scale_rows(products_, padded(band), factors.data());
    const std::array results = {modified_, slopes_};
    run(*desc_.score_mod, band, std::span(results).first(slopes_.data == nullptr ? 1 : 2));
  }
  if (band.is_partial) {
    run(*desc_.mask_mod, band, {&mask_, 1});
    loops_.hide(scores, mask_, band.extent());
  }
  hide_tails(band, scores);
  return scores;
}

const Matrix& Scores::kept(const Band& band) {
  run(*desc_.keep, band, {&mask_, 1});
  return mask_;
}

/// Each few keys meet every query while they are in the first-level cache. Meanwhile their values
/// are fetched, so that memory is never idle.
void Scores::multiply_by_dots(const Matrix& queries, Extent extent) const {
  const MicroKernel& dots = gemv_micro_kernel(key_rows_.dtype);
  const Matrix values =
      matrix_at(desc_.value, plane_ / tiling_.groups, plane_ % tiling_.groups, keys_.begin);
  const int64_t keys_left = tiling_.keys(plane_).end - keys_.begin;
  Tile tile{};
  tile.a_step = key_rows_.row_step;
  tile.depth = tiling_.width;
  tile.result_step = products_.column_step;
  for (int64_t key = 0; key < extent.columns; key += dots.rows) {
    const int64_t count = std::min(dots.rows, extent.columns - key);
    if (key_rows_.data != key_room_ && key + kKeysAhead + count <= keys_left) {
      prefetch_block(key_rows_.at(key + kKeysAhead, 0), {count, tiling_.width});
    }
    if (values.has_dense_rows()) prefetch_block(values.at(key, 0), {count, tiling_.value_width});
    const TileKernel multiply_gemv = dots.tile_kernel(count, 1);
    tile.a = key_rows_.at(key, 0).data;
    for (int64_t row = 0; row < extent.rows; ++row) {
      tile.b = queries.at(row, 0).data;
      tile.result = products_.at(row, key).data;
      multiply_gemv(tile);
    }
  }
}

void Scores::run(const ScoreProgram& function, const Band& band,
                 std::span<const Matrix> results) const {
  const BoundProgram bound(
      MapDesc{.program = function.program, .inputs = function.inputs, .scalars = function.scalars},
      kScorePlanes);
  const QueryTile& tile = band.tile;
  const Region region = {
      tile.queries.begin, band.keys.begin, {tile.queries.size(), band.keys.size()}};
  tile.for_each_head([&](int64_t head, int64_t row) {
    std::array<Matrix, 2> targets;
    std::ranges::transform(results, targets.begin(),
                           [&](const Matrix& result) { return result.at(row, 0); });
    Interpreter(bound, tile.batch * desc_.query.shape[1] + head)
        .run_into(std::span(targets).first(results.size()), region, products_.at(row, 0));
  });
}

/// Hides the keys past each query's causal limit, and the padding.
void Scores::hide_tails(const Band& band, const Matrix& scores) const {
  const QueryTile& tile = band.tile;
  const int64_t columns = padded(band).columns;
  const auto visible = [&](int64_t query) {
    return std::clamp(tiling_.causal_end(tile.batch, query), band.keys.begin, band.keys.end) -
           band.keys.begin;
  };
  if (visible(tile.queries.begin) == columns) return;
  tile.for_each_head([&](int64_t /*head*/, int64_t first_row) {
    for (int64_t i = 0; i < tile.queries.size(); ++i) {
      auto* row = scores.row<float>(first_row + i);
      std::fill(row + visible(tile.queries.begin + i), row + columns,
                -std::numeric_limits<float>::infinity());
    }
  });
}

}  // namespace tenfuse::cpu
