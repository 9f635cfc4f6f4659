#pragma once

// The tiles of an attention kernel, and the steps of each. A tile is `kRows` queries, which take
// the keys in steps of `kColumns`; for the gradients of keys and values, it is the other way round.
// So each result is summed by one thread in a fixed order, at the price of computing the scores and
// their gradients twice in backward. The host defines `Element`, `kPass`, `Tiling` and the
// functions ahead of this file.

#include "attention/functions.cuh"
#include "attention/softmax.cuh"
#include "common/fault.cuh"
#include "common/fragment.cuh"
#include "common/grid.cuh"
#include "common/tile.cuh"

constexpr int kRows = Tiling::kRows;
constexpr int kColumns = Tiling::kColumns;
constexpr int kConsumerWarps = kRows / 16;
constexpr bool kKeyRows = kPass != Pass::Forward && kPass != Pass::QueryGradient;
// In decoding, the rows are the queries of all the heads of a group.
constexpr bool kFolded = Tiling::kFolded;

struct Functions {
  ScoreMod score_mod;
  MaskMod mask_mod;
  Keep keep;
};

using FirstTile = SwizzledTile<Element, kColumns, Tiling::kWidth>;
using SecondTile = SwizzledTile<Element, kColumns, Tiling::kValueWidth>;
using ColumnTerms = Array<QueryTerms, kKeyRows ? kColumns / 2 : 0>;

template <bool kBoth>
struct ResidentTiles {
  SwizzledTile<Element, kRows, Tiling::kWidth> first;
};
template <>
struct ResidentTiles<true> : ResidentTiles<false> {
  SwizzledTile<Element, kRows, Tiling::kValueWidth> second;
};
constexpr bool kTwoResidents = kPass != Pass::Forward && kPass != Pass::ValueGradient;
using Residents = ResidentTiles<kTwoResidents>;

template <class T>
__forceinline__ T* row_of(const Strided& view, int batch, int head, int row) {
  return reinterpret_cast<T*>(view.data) + batch * view.batch + head * view.head + row * view.row;
}

__forceinline__ const QueryTerms* terms_of(const Attention& attention, int batch, int head,
                                           int query) {
  const int64 row = (int64(batch) * attention.heads + head) * attention.padded_queries + query;
  return attention.terms + row / 2;
}

// A row of the resident operands and of the results.
struct Row {
  int head, index;
  bool exists;
};

struct Tile {
  // `head` is a group's number where the rows are keys, or folded.
  int batch, head, first_row, split;
  // The keys that some query may see are within these.
  int start, end;
  // Query i sees no key after i + offset.
  int offset;

  __forceinline__ Row row(const Attention& attention, int row) const {
    row += first_row;
    if constexpr (kFolded) {
      const int member = row / attention.queries;
      return {head * attention.group_size + min(member, attention.group_size - 1),
              row - member * attention.queries, member < attention.group_size};
    } else {
      return {head, row, row < (kKeyRows ? attention.keys : attention.queries)};
    }
  }

  __forceinline__ int group(const Attention& attention) const {
    return kKeyRows || kFolded ? head : uint32(head) / attention.group_size;
  }

  // Whether a key may count. Any other may hold NaN, which an MMA would not multiply away.
  __forceinline__ bool counts(const Attention& attention, int group, int key) const {
    if (key < start || key >= end) return false;
    return !MaskMod::kPresent ||
           row_of<const uint8>(attention.seen, batch, group, 0)[key * attention.seen.column];
  }

  // The same for a row of a step. A query counts if it has a key.
  __forceinline__ bool streamed_counts(const Attention& attention, int head, int index) const {
    if constexpr (!kKeyRows) return counts(attention, head, index);
    if (index >= attention.queries) return false;
    if constexpr (!MaskMod::kPresent) return index + offset >= start;
    return terms_of(attention, batch, head, index)->offset[index % 2] != infinity();
  }
};

__forceinline__ int64 read(const PerSequence& values, int batch, int64 absent) {
  if (values.data == nullptr) return absent;
  const char* address = values.data + batch * values.stride;
  return values.is_int64 ? *reinterpret_cast<const int64*>(address)
                         : *reinterpret_cast<const int*>(address);
}

// `value`, clipped to [0, most]. If that changes it, the host finds out when it next waits.
__forceinline__ int checked(const Attention& attention, int64 value, int most) {
  if (uint64(value) <= most) return value;
  report_index(*attention.fault, attention.op, value, most + 1);
  return value < 0 ? 0 : most;
}

// All of a tile that needs no load.
__forceinline__ Tile place_of_tile(const Attention& attention, uint32 index) {
  const uint32 per_head = attention.row_tiles * attention.splits;
  const uint32 per_section = per_head * attention.section_heads;
  // A short section comes first, so that the last one has enough small tiles to even out the end.
  const uint32 in_short = attention.tiles % per_section;
  const bool is_short = index < in_short;
  const uint32 within = is_short ? index : (index - in_short) % per_section;
  const uint32 heads = is_short ? in_short / per_head : attention.section_heads;
  const uint32 head = (index - within) / per_head + within % heads;
  const uint32 rank = within / heads;
  const uint32 per_batch =
      uint32(attention.heads) / (kKeyRows || kFolded ? attention.group_size : 1);

  Tile tile;
  tile.batch = head / per_batch;
  tile.head = head % per_batch;
  tile.split = kFolded ? rank / attention.row_tiles : 0;
  tile.first_row = kRows * (kKeyRows ? rank : attention.row_tiles - 1 - rank % attention.row_tiles);
  return tile;
}

__forceinline__ Tile with_keys(const Attention& attention, Tile tile) {
  const int64 start = read(attention.kv_start, tile.batch, 0);
  const int64 length = read(attention.kv_length, tile.batch, 0);
  const int64 offset =
      attention.causal ? read(attention.q_offset, tile.batch, 0) : int64(attention.keys);
  tile.offset = min(max(offset, -int64(attention.queries)), int64(attention.keys));
  tile.start = checked(attention, start, attention.keys);
  const int rest = attention.keys - tile.start;
  const int count = attention.kv_length.data == nullptr ? rest : checked(attention, length, rest);
  tile.end = min(tile.start + count, attention.queries + tile.offset);
  return tile;
}

__forceinline__ Tile locate_tile(const Attention& attention, uint32 index) {
  return with_keys(attention, place_of_tile(attention, index));
}

struct Step {
  // Where its rows of the streamed operands are.
  int head, first;
  // Whether some score of the step may be hidden.
  bool is_cut;
  bool is_last;
};

// The steps of a tile in which some score is visible. A tile with none has one step all the same,
// in which all are hidden. Used by whole warps.
class Walk {
 public:
  __forceinline__ Walk(const Attention& attention, const Tile& tile)
      : attention_(attention), tile_(tile) {
    if constexpr (kKeyRows) {
      const int first_key = max(tile.first_row, tile.start);
      const bool counts = first_key < min(tile.first_row + kRows, tile.end);
      begin_ = counts ? max(first_key - tile.offset, 0) / kColumns * kColumns : 0;
      per_head_ = ceil_div(attention.queries - begin_, kColumns);
      steps_ = counts ? per_head_ * attention.group_size : 0;
      head_ = tile.head * attention.group_size;
    } else {
      begin_ = tile.start + first_key_of(tile.split);
      const int end = min(tile.end, kFolded ? tile.start + first_key_of(tile.split + 1)
                                            : tile.first_row + kRows + tile.offset);
      steps_ = ceil_div(max(end - begin_, 0), kColumns);
      head_ = tile.group(attention);
    }
    advance();
  }

  __forceinline__ bool is_done() const { return ahead_ >= steps_; }

  __forceinline__ Step next() {
    Step step = at(is_done() ? 0 : ahead_);
    step.is_cut |= is_done() || (partial_ >> ahead_ % kWarpSize & 1) != 0;
    advance();
    step.is_last = is_done();
    return step;
  }

 private:
  // The host's `kAttentionBlock` and `BlockClass`.
  static constexpr int kBlock = 128;
  enum Class { kEmpty, kPartial, kFull };

  __forceinline__ Step at(uint32 index) const {
    if constexpr (kKeyRows) {
      const int first = begin_ + index % per_head_ * kColumns;
      return {head_ + int(index / per_head_), first,
              first + tile_.offset < min(tile_.first_row + kRows, attention_.keys) - 1 ||
                  first + kColumns > attention_.queries};
    } else {
      const int first = begin_ + index * kColumns;
      const int first_query = kFolded ? 0 : tile_.first_row;
      return {head_, first, first + kColumns > min(tile_.end, first_query + tile_.offset + 1)};
    }
  }

  __forceinline__ Class class_of(const Step& step) const {
    const Strided& blocks = attention_.blocks;
    if (blocks.data == nullptr) return kPartial;
    const uint32 query = kKeyRows ? step.first : kFolded ? 0 : tile_.first_row;
    const uint32 key = kKeyRows ? tile_.first_row : step.first;
    const int head = kKeyRows ? step.head : tile_.head * (kFolded ? attention_.group_size : 1);
    const uint8* first = row_of<const uint8>(blocks, tile_.batch, head, query / kBlock) +
                         key / kBlock * blocks.column;
    static_assert(!MaskMod::kPresent || (kBlock % kColumns == 0 && kBlock % kRows == 0));
    for (int member = 1; kFolded && blocks.head != 0 && member < attention_.group_size; ++member) {
      if (first[member * blocks.head] != *first) return kPartial;
    }
    return Class(*first);
  }

  // With a mask, each lane looks up the class of one of the next 32 steps.
  __forceinline__ void advance() {
    if constexpr (MaskMod::kPresent) {
      int window = ahead_ & -kWarpSize;
      while (pending_ == 0 && (window += kWarpSize) < steps_) {
        const int index = window + lane_id();
        const Class found = index < steps_ ? class_of(at(index)) : kEmpty;
        pending_ = __ballot_sync(~0u, found != kEmpty);
        partial_ = __ballot_sync(~0u, found == kPartial);
      }
      ahead_ = pending_ == 0 ? steps_ : window + __ffs(pending_) - 1;
      pending_ &= pending_ - 1;
    } else {
      ++ahead_;
    }
  }

  const Attention& attention_;
  const Tile tile_;
  int head_, begin_, steps_;
  uint32 per_head_ = 1;
  int ahead_ = -1;
  uint32 pending_ = 0;
  uint32 partial_ = 0;
};
