#pragma once

// The tensor-core kernel of Ampere and Ada, which every later GPU also runs. One `mma.sync` covers
// 16 rows, 8 columns and 32 bytes of K, whatever the dtype.

#include "gemm/pipeline.cuh"

class WarpMmaCore {
  static constexpr int kBlocksDown = WarpTile::kRows / 16;
  static constexpr int kBlocksAcross = WarpTile::kColumns / 16;
  static constexpr int kSliceDepth = 32 / sizeof(Element);
  static constexpr bool kIsDouble = kSame<Element, double>;

  // 16 rows of a slice. Its words are the upper and the lower 8 rows of the first half of the
  // slice, then those of the second.
  using Fragment = Conditional<kIsDouble, Array<double, 2>, Array<uint32, 4>>;

 public:
  using PanelA = Panel<Tiling::kRows, Problem::A::kKMajor, Tiling::kPaddingA>;
  using PanelB = Panel<Tiling::kColumns, Problem::B::kKMajor, Tiling::kPaddingB>;
  static constexpr int kSlices = Tiling::kDepth / kSliceDepth;

  struct Fragments {
    Fragment a[kBlocksDown];
    Fragment b[kBlocksAcross];
  };

  __forceinline__ void load(Stage<WarpMmaCore>& stage, int slice, Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < kBlocksDown; ++i) {
      fragments.a[i] = load_fragment<false>(stage.a, warp_.row, {16 * i, slice * kSliceDepth});
    }
#pragma unroll
    for (int j = 0; j < kBlocksAcross; ++j) {
      fragments.b[j] = load_fragment<true>(stage.b, warp_.column, {16 * j, slice * kSliceDepth});
    }
  }

  __forceinline__ void multiply(const Fragments& fragments) {
#pragma unroll
    for (int j = 0; j < 2 * kBlocksAcross; ++j) {
#pragma unroll
      for (int step = 0; step < kBlocksDown; ++step) {
        const int i = j % 2 == 0 ? step : kBlocksDown - 1 - step;
        multiply_block(sums_[i][j], fragments.a[i], fragments.b[j / 2], j % 2);
      }
    }
  }

  __forceinline__ void store(AccumulatorTile& tile) const {
#pragma unroll
    for (int i = 0; i < 2 * kBlocksDown; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kBlocksAcross; ++j) {
        const Array<Accumulator, 4>& sums = sums_[i / 2][j];
        tile.at<2>(warp_.row + 8 * i + warp_.lane / 4,
                   warp_.column + 8 * j + warp_.lane % 4 * 2) = {sums[i % 2 * 2],
                                                                 sums[i % 2 * 2 + 1]};
      }
    }
  }

 private:
  // With `kRowsFirst`, the upper rows' two words come first: an instruction takes B's words from
  // neighbouring registers.
  template <bool kRowsFirst, class AnyPanel>
  __forceinline__ auto load_fragment(AnyPanel& panel, int first_row, Spot at) const {
    const auto row_of = [](int word) { return 8 * (kRowsFirst ? word / 2 : word % 2); };
    const auto k_of = [](int word) { return kSliceDepth / 2 * (kRowsFirst ? word % 2 : word / 2); };
    const int lane = warp_.lane;
    if constexpr (kIsDouble) {
      const Spot mine{first_row + lane / 4, lane % 4};
      return Array<Element, 2>{*panel.at(mine, at), *panel.at(mine, {at.row + 8, at.k})};
    } else if constexpr (AnyPanel::kKMajor) {
      const Spot line{first_row + row_of(lane / 8) + lane % 8, k_of(lane / 8)};
      return rounded(ptx::ldmatrix<false>(ptx::shared_address(panel.at(line, at))));
    } else if constexpr (sizeof(Element) == 2) {
      const Spot line{first_row + row_of(lane / 8), k_of(lane / 8) + lane % 8};
      return ptx::ldmatrix<true>(ptx::shared_address(panel.at(line, at)));
    } else {
      constexpr int kPerWord = 4 / sizeof(Element);
      const Spot mine{first_row + lane / 4, lane % 4 * kPerWord};
      Array<uint32, 4> words;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        Array<Element, kPerWord> elements;
#pragma unroll
        for (int i = 0; i < kPerWord; ++i) {
          elements[i] = *panel.at(mine, {at.row + row_of(word), at.k + k_of(word) + i});
        }
        words[word] = bit_cast<uint32>(elements);
      }
      return rounded(words);
    }
  }

  // The tensor cores would truncate a float32.
  static __forceinline__ Array<uint32, 4> rounded(Array<uint32, 4> words) {
    if constexpr (kSame<Element, float>) {
#pragma unroll
      for (int word = 0; word < 4; ++word) words[word] = ptx::cvt_rna_tf32(words[word]);
    }
    return words;
  }

  template <class Sums, class AnyFragment>
  static __forceinline__ void multiply_block(Sums& sums, const AnyFragment& a, const AnyFragment& b,
                                             int half) {
    if constexpr (kIsDouble) {
      ptx::mma(sums, a, b[half]);
    } else if constexpr (kIsFloat8<Element>) {
      // FP8 tensor cores keep fewer bits of their accumulator than float32 has.
      Sums part = {};
      ptx::mma<Element>(part, a, b[2 * half], b[2 * half + 1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    } else {
      ptx::mma<Element>(sums, a, b[2 * half], b[2 * half + 1]);
    }
  }

  const WarpTile warp_{};
  Array<Accumulator, 4> sums_[kBlocksDown][2 * kBlocksAcross] = {};
};

extern "C" __global__ void __launch_bounds__(kThreads, Tiling::kResidentBlocks)
    gemm_sm80(const __grid_constant__ Gemm gemm, const __grid_constant__ Program::Scalars scalars,
              const __grid_constant__ Windows windows) {
  compute_tile<WarpMmaCore>(gemm, scalars, windows);
}
