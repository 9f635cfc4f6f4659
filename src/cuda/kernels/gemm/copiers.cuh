#pragma once

// What fills the panels of gemm/pipeline.cuh, one after another: from a matrix, or from images.

#include "common/ptx.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/patches.cuh"

struct Spot {
  int row, k;
};

// A thread's pieces of a panel. A line runs along the axis that is the closer in global memory.
template <class Target, class Layout>
struct PanelShare {
  static constexpr bool kKMajor = Layout::kKMajor;
  static constexpr bool kTransposes = kKMajor != Target::kKMajor;
  static constexpr int kLines = kKMajor ? Target::kRows : Tiling::kDepth;
  static constexpr int kLength = kKMajor ? Tiling::kDepth : Target::kRows;
  static constexpr int kPiece = kTransposes ? 1 : Layout::kCopyBytes / sizeof(Element);
  static constexpr int kPieceBytes = kPiece * sizeof(Element);
  // A warp that transposes writes 8 by 4 elements, which fall into different banks.
  static constexpr int kMostLanes = kTransposes ? 8 : kWarpSize;
  static constexpr int kLanes = kLength / kPiece < kMostLanes ? kLength / kPiece : kMostLanes;
  static constexpr int kLineStep = kThreads / kLanes;
  static constexpr int kPlaceStep = kLanes * kPiece;
  // Pieces too small for an asynchronous copy pass through registers, a few at a time.
  static constexpr int kUnrolledLines = kPieceBytes < 4 ? 4 : kLines;

  // Of the panel that are in the operand.
  const int rows;
  const int line = threadIdx.x / kLanes;
  const int place = threadIdx.x % kLanes * kPiece;

  __forceinline__ explicit PanelShare(int64 rows_left)
      : rows(min(rows_left, int64(Target::kRows))) {}

  __forceinline__ bool is_idle() const { return kLines % kLineStep != 0 && line >= kLines; }

  // The piece that is `down` lines and `along` places from the thread's first. It is zeros unless
  // `exists`, and past the last row or `depth` of K.
  __forceinline__ void copy(Target& panel, int depth, int down, int along, const char* source,
                            bool exists = true) const {
    Element* target = panel.at(spot(line, place), spot(down, along));
    const bool inside = exists && down < (kKMajor ? rows : depth) - line &&
                        along < (kKMajor ? depth : rows) - place;
    if constexpr (kPieceBytes < 4) {
      *target = inside ? *reinterpret_cast<const Element*>(source) : Element{};
    } else {
      ptx::cp_async<kPieceBytes>(ptx::shared_address(target), source, inside);
    }
  }

  static constexpr Spot spot(int line, int place) {
    return kKMajor ? Spot{line, place} : Spot{place, line};
  }
};

template <class Target, class Layout>
class MatrixCopier {
  using Share = PanelShare<Target, Layout>;

 public:
  __forceinline__ MatrixCopier(const Gemm& gemm, const Windows&, const Tile& tile,
                               const Operand& operand, int64 first_row, int64 rows)
      : matrix_(operand.matrix),
        share_(rows - first_row),
        source_(reinterpret_cast<const char*>(
                    tile.address<Element>(operand, first_row, tile.k_begin(gemm))) +
                share_.line * line_stride() + share_.place * place_stride()) {}

  __forceinline__ void copy_next(Target& panel, int depth) {
    const char* source = source_;
    if (!share_.is_idle()) {
#pragma unroll Share::kUnrolledLines
      for (int line = 0; line < Share::kLines; line += Share::kLineStep) {
#pragma unroll
        for (int place = 0; place < Share::kLength; place += Share::kPlaceStep) {
          share_.copy(panel, depth, line, place, source + place * place_stride());
        }
        source += Share::kLineStep * line_stride();
      }
    }
    source_ += Tiling::kDepth * (Layout::kKMajor ? place_stride() : line_stride());
  }

 private:
  // In bytes.
  __forceinline__ int64 line_stride() const {
    return sizeof(Element) * (Layout::kKMajor ? matrix_.row_stride : matrix_.column_stride);
  }
  __forceinline__ int64 place_stride() const {
    if constexpr (Layout::kContiguous) return sizeof(Element);
    return sizeof(Element) * (Layout::kKMajor ? matrix_.column_stride : matrix_.row_stride);
  }

  const Matrix& matrix_;
  const Share share_;
  const char* source_;
};

// A piece lies within one tap. Its window is found anew for each panel, since the accumulators
// leave no registers to remember it in.
template <class Target, class Layout>
class PatchCopier {
  using Share = PanelShare<Target, Layout>;

 public:
  __forceinline__ PatchCopier(const Gemm& gemm, const Windows& windows, const Tile& tile,
                              const Operand&, int64 first_row, int64 rows)
      : windows_(windows), share_(rows - first_row) {
    const FirstPatch first(gemm, windows, tile);
    const int k = tile.k_begin(gemm);
    channel_ = first.channel;
    window_ = first.window + (Layout::kKMajor ? int(first_row) : k) + share_.line;
    term_ = (Layout::kKMajor ? k : int(first_row)) + share_.place;
  }

  __forceinline__ void copy_next(Target& panel, int depth) {
    ptx::pin(window_);
    if (!share_.is_idle()) {
#pragma unroll Share::kUnrolledLines
      for (int line = 0; line < Share::kLines; line += Share::kLineStep) {
        const Corner corner = corner_of(windows_, window_ + line);
#pragma unroll
        for (int place = 0; place < Share::kLength; place += Share::kPlaceStep) {
          const Tap tap = tap_of(windows_, term_ + place);
          const uint32 y = uint32(corner.y) + tap.y, x = uint32(corner.x) + tap.x;
          const uint64 offset = uint32(corner.image) * uint64(windows_.image_step) +
                                y * uint64(windows_.rows.step) + x * uint64(windows_.columns.step);
          const char* first = windows_.images + int64(channel_ + tap.channel) * sizeof(Element);
          share_.copy(panel, depth, line, place,
                      reinterpret_cast<const char*>(uint64(first) + offset),
                      is_inside(windows_.rows, y) && is_inside(windows_.columns, x));
        }
      }
    }
    (Layout::kKMajor ? term_ : window_) += Tiling::kDepth;
  }

 private:
  const Windows& windows_;
  const Share share_;
  int channel_, window_, term_;
};

template <bool kOfPatches, class Target, class Layout>
using Copier = Conditional<kOfPatches, PatchCopier<Target, Layout>, MatrixCopier<Target, Layout>>;
