#pragma once

// Attention from Ampere on, and for float32 and decoding on Hopper too. A block has one tile, with
// a warp for each 16 rows, and all its threads load the next step while they multiply this one. The
// pass's file defines `attend`.

#include "attention/tiles.cuh"
#include "attention/warp_mma.cuh"

constexpr int kBlockThreads = kConsumerWarps * kWarpSize;

struct Shared {
  Residents residents;
  FirstTile first[2];
  SecondTile second[2];
  alignas(16) ColumnTerms terms[2];
  uint32 spare_word;
};
static_assert(sizeof(Shared) <= Tiling::kSharedBytes);

struct SourceLine {
  const Element* first;
  bool exists;
};

// Starts to copy `width` elements of each line, or zeros. `source(line, further)` gives the
// SourceLine of their sum, where only the second changes from call to call.
template <int kLines, int kExtent, class Source>
__forceinline__ void load_tile(SwizzledTile<Element, kLines, kExtent>& tile, int width,
                               const Source& source) {
  constexpr int kPiece = 16 / sizeof(Element);
  constexpr int kLanes = kExtent % (8 * kPiece) == 0 ? 8 : 4;
  constexpr int kLinesAtOnce = kBlockThreads / kLanes;
  const int my_line = threadIdx.x / kLanes, my_element = threadIdx.x % kLanes * kPiece;
  uint32 target = tile.address(my_line, my_element);
  ptx::pin(target);
#pragma unroll
  for (int first = 0; first < kLines; first += kLinesAtOnce) {
    if (kLines % kLinesAtOnce != 0 && first + my_line >= kLines) break;
    const auto [row, exists] = source(my_line, first);
#pragma unroll
    for (int start = 0; start < kExtent; start += kLanes * kPiece) {
      ptx::cp_async<16>(tile.moved(target, first, start), row + my_element + start,
                        exists && my_element + start < width);
    }
  }
}

// The same calls as attention/sm90.cuh's. One barrier a step guards every tile.
class Feed {
 public:
  static constexpr bool kIsAsynchronous = false;

  __forceinline__ Feed(const Attention& attention, Shared& shared, const Tile& tile)
      : attention_(attention), shared_(shared), tile_(tile), walk_(attention, tile_) {}

  __forceinline__ bool has_steps() const { return !walk_.is_done(); }

  // True the first time.
  __forceinline__ bool wait_for_residents() {
    if (has_begun_) return false;
    has_begun_ = true;
    [&](auto& residents) {
      load_resident(residents.first, 0, attention_.width);
      if constexpr (kTwoResidents) load_resident(residents.second, 1, attention_.value_width);
    }(shared_.residents);
    load_next_step();
    return true;
  }
  __forceinline__ const Tile& tile() const { return tile_; }
  __forceinline__ const Residents& residents() const { return shared_.residents; }
  __forceinline__ int first_row() const { return threadIdx.x / kWarpSize * 16; }

  __forceinline__ Step wait_for_first() {
    const Step step = next_;
    ptx::cp_async_wait_group<0>();
    __syncthreads();
    stage_ ^= 1;
    if (!step.is_last) load_next_step();
    return step;
  }
  __forceinline__ const FirstTile& first() const { return shared_.first[stage_]; }
  __forceinline__ const SecondTile& second() const { return shared_.second[stage_]; }
  __forceinline__ const ColumnTerms& terms() const { return shared_.terms[stage_]; }

  __forceinline__ uint32& spare_word() const { return shared_.spare_word; }

  __forceinline__ void wait_for_second() const {}
  __forceinline__ void release_residents() const {}
  __forceinline__ void release_first() const {}
  __forceinline__ void release_second() const {}

 private:
  __forceinline__ void load_resident(auto& target, int which, int width) const {
    load_tile(target, width, [&](int line, int further) {
      const Row row = tile_.row(attention_, line + further);
      return SourceLine{
          row_of<const Element>(attention_.resident[which], tile_.batch, row.head, row.index),
          row.exists};
    });
  }

  __forceinline__ void load_streamed(auto& target, int which, int width) const {
    const Strided& view = attention_.streamed[which];
    const Element* first = row_of<const Element>(view, tile_.batch, next_.head, next_.first);
    load_tile(target, width, [&](int line, int further) {
      const int index = next_.first + line + further;
      const bool counts =
          !kKeyRows && !MaskMod::kPresent
              ? index < tile_.end
              : !next_.is_cut || tile_.streamed_counts(attention_, next_.head, index);
      return SourceLine{first + line * view.row + further * view.row, counts};
    });
  }

  __forceinline__ void load_next_step() {
    next_ = walk_.next();
    load_streamed(shared_.first[stage_ ^ 1], 0, attention_.width);
    load_streamed(shared_.second[stage_ ^ 1], 1, attention_.value_width);
    if (kKeyRows && threadIdx.x < sizeof(ColumnTerms) / 16) {
      static_assert(sizeof(ColumnTerms) / 16 <= kBlockThreads);
      const auto* source = terms_of(attention_, tile_.batch, next_.head, next_.first);
      ptx::cp_async<16>(ptx::shared_address(&shared_.terms[stage_ ^ 1]) + 16 * threadIdx.x,
                        reinterpret_cast<const char*>(source) + 16 * threadIdx.x, true);
    }
    ptx::cp_async_commit_group();
  }

  const Attention& attention_;
  Shared& shared_;
  const Tile tile_;
  Walk walk_;
  Step next_;
  int stage_ = 1;
  bool has_begun_ = false;
};

// These MMAs are over when they return.
__forceinline__ void pin(auto&, auto&) {}
template <int kPending>
__forceinline__ void wait_for_mmas(auto&) {}

__forceinline__ void attend(const Attention& attention, const Functions& functions, Feed& feed);

extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
    TENFUSE_ENTRY(const __grid_constant__ Attention attention,
                  const __grid_constant__ Functions functions) {
  extern __shared__ __align__(1024) char memory[];
  Tile tile = place_of_tile(attention, blockIdx.x);
  // Keeps its divisions ahead of the wait.
  ptx::pin(tile.batch);
  ptx::pin(tile.head);
  ptx::pin(tile.first_row);
  if (kFolded) ptx::pin(tile.split);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  Feed feed(attention, *reinterpret_cast<Shared*>(memory), with_keys(attention, tile));
  attend(attention, functions, feed);
}
