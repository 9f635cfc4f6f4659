#include "cpu/attention/tiling.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kMostGemvRows = 8;
/// Beyond it, an offset shows all keys or none.
constexpr int64_t kLargestOffset = int64_t{1} << 31;

int64_t element_or(const View& view, int64_t index, int64_t fallback) {
  if (view.storage == nullptr) return fallback;
  const int64_t offset = index * view.strides[0];
  return view.dtype == DType::Int64 ? reinterpret_cast<const int64_t*>(view.data())[offset]
                                    : reinterpret_cast<const int32_t*>(view.data())[offset];
}

Interval range_of(const AttentionDesc& desc, int64_t batch) {
  const int64_t keys = desc.key.shape[2];
  const int64_t start = element_or(desc.kv_start, batch, 0);
  if (start < 0 || start > keys) {
    fail<IndexOutOfRange>(desc.op, "kv_start ", start, " is outside ", keys, " keys");
  }
  const int64_t length = element_or(desc.kv_length, batch, keys - start);
  if (length < 0 || length > keys - start) {
    fail<IndexOutOfRange>(desc.op, "kv_length ", length, " from key ", start, " is outside ", keys,
                          " keys");
  }
  return {start, start + length};
}

const MicroKernel& fastest_kernel(DType dtype) {
  const MicroKernel* amx = amx_micro_kernel(dtype);
  return amx != nullptr ? *amx : vector_micro_kernel(dtype);
}

}  // namespace

Matrix matrix_at(const View& view, int64_t batch, int64_t head, int64_t row) {
  const int64_t size = itemsize(view.dtype);
  const int64_t offset = batch * view.strides[0] + head * view.strides[1] + row * view.strides[2];
  return {view.data() + offset * size, view.dtype, view.strides[2] * size,
          view.shape.size() > 3 ? view.strides[3] * size : size};
}

Tiling::Tiling(const AttentionDesc& attention)
    : desc(attention),
      groups(desc.key.shape[1]),
      group_heads(desc.query.shape[1] / groups),
      queries(desc.query.shape[2]),
      width(desc.query.shape[3]),
      value_width(desc.value.shape[3]),
      tile_heads(std::clamp<int64_t>(kAttentionBlock / queries, 1, group_heads)),
      tile_rows(tile_heads * std::min<int64_t>(queries, kAttentionBlock)),
      head_tiles(ceil_div(group_heads, tile_heads)),
      query_tiles(ceil_div(queries, kAttentionBlock)),
      is_batch_invariant(get_batch_invariant()),
      has_few_rows(group_heads * queries <= kMostGemvRows),
      is_gemv(has_few_rows && !is_batch_invariant),
      kernel(fastest_kernel(desc.query.dtype)) {
  for (int64_t batch = 0; batch < desc.query.shape[0]; ++batch) {
    const int64_t offset = element_or(desc.q_offset, batch, 0);
    sequences_.push_back(
        {range_of(desc, batch), std::clamp(offset, -kLargestOffset, kLargestOffset)});
    Interval& range = sequences_.back().keys;
    range.end = std::clamp(causal_end(batch, queries - 1), range.begin, range.end);
  }
}

QueryTile Tiling::tile(int64_t plane, int64_t index) const {
  const int64_t group = plane % groups;
  const int64_t head = group * group_heads + index % head_tiles * tile_heads;
  const int64_t query = index / head_tiles * kAttentionBlock;
  return {plane / groups,
          group,
          {head, std::min(head + tile_heads, (group + 1) * group_heads)},
          {query, std::min(query + kAttentionBlock, queries)}};
}

int64_t Tiling::blocks(int64_t plane) const {
  return ceil_div(keys(plane).size(), kAttentionBlock);
}

int64_t Tiling::most_blocks() const {
  int64_t longest = 0;
  for (const Sequence& sequence : sequences_) longest = std::max(longest, sequence.keys.size());
  return ceil_div(longest, kAttentionBlock);
}

Interval Tiling::keys(int64_t plane, int64_t block) const {
  const Interval all = keys(plane);
  const int64_t first = all.begin + block * kAttentionBlock;
  return {first, std::min(first + kAttentionBlock, all.end)};
}

BlockClass Tiling::class_of(const QueryTile& tile, int64_t block) const {
  if (!desc.mask_mod) return BlockClass::Full;
  if (desc.blocks.storage == nullptr) return BlockClass::Partial;
  const auto of_head = [&](int64_t head) {
    const Matrix row =
        matrix_at(desc.blocks, tile.batch, head, tile.queries.begin / kAttentionBlock);
    return *row.at(0, block).row<BlockClass>(0);
  };
  const BlockClass first = of_head(tile.heads.begin);
  for (int64_t head = tile.heads.begin + 1; head < tile.heads.end; ++head) {
    if (of_head(head) != first) return BlockClass::Partial;
  }
  return first;
}

double Tiling::cycles() const {
  double all_keys = 0;
  for (const Sequence& sequence : sequences_) all_keys += static_cast<double>(sequence.keys.size());
  const auto rows = static_cast<double>(group_heads * queries);
  const auto widths = static_cast<double>(width + value_width);
  return all_keys * static_cast<double>(groups) * (rows * (widths / kernel.speed + 1) + widths / 2);
}

}  // namespace tenfuse::cpu
