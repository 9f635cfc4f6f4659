#include "cpu/kernels/conv.hpp"

#include <algorithm>
#include <type_traits>

#include "cpu/kernels/kernels.hpp"
#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/conv.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/pack-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

using Pixel = Pack<float, kChunk / kLanes<float>>;

/// The pixels of sums that the registers hold, beside the one that multiplies them all.
constexpr int most_sums(bool broadcasts) {
  if (HWY_TARGET == HWY_SCALAR) return 1;
  if (HWY_TARGET == HWY_AVX3) return 10;
  return HWY_TARGET == HWY_AVX2 && !broadcasts ? 7 : 6;
}

/// Reads the lines that `spread` wrote.
struct SpreadReader {
  static constexpr int kMostSums = most_sums(false);

  explicit SpreadReader(const TermLines& /*terms*/) {}
  HWY_INLINE Pixel operator()(const float* line, int64_t pixel) const {
    return load<Pixel>(line + pixel * kChunk);
  }
};

/// Reads one input for each `kOutputs` of a chunk.
template <int64_t kOutputs>
struct BroadcastReader {
  static constexpr int kMostSums = most_sums(true);

  explicit BroadcastReader(const TermLines& terms) : step(terms.pixel_step) {
    for (int i = 0; i < kChunk / kOutputs; ++i) places[i] = terms.first_channels[i * kOutputs];
  }
  HWY_INLINE Pixel operator()(const float* line, int64_t pixel) const {
    Pixel result;
    TENFUSE_UNROLL
    for (int i = 0; i < Pixel::kParts; ++i) {
      const float* group = line + places[i * kLanes<float> / kOutputs];
      result.part[i] = hn::Set(Tag<float>(), group[pixel * step]);
    }
    return result;
  }

  int64_t step;
  int64_t places[kChunk / kOutputs];
};

HWY_FLATTEN void spread(const Matrix& source, Extent extent, int64_t first,
                        const SpreadLines& lines) {
  constexpr int64_t kWidth = kLanes<float>;
  const Tag<float> tag;
  const Tag<int32_t> integers;
  const Matrix from = source;
  const int64_t end = first + extent.rows, length = lines.length;
  for (int64_t output = 0; output < std::ssize(lines.first_channels); output += kWidth) {
    const int32_t* firsts = lines.first_channels.data() + output;
    for (int64_t channel = 0; channel < lines.group_channels; ++channel) {
      float* line = lines.data + output / kChunk * lines.chunk_step + channel * lines.channel_step +
                    output % kChunk;
      const auto start =
          std::max<int64_t>(std::min(firsts[0] + channel, extent.columns - kWidth), 0);
      const auto places = hn::Add(hn::LoadU(integers, firsts),
                                  hn::Set(integers, static_cast<int32_t>(channel - start)));
      const auto fill = [&](const auto& pick) HWY_ATTR {
        for (int64_t i = 0; i < first; ++i) hn::Store(hn::Zero(tag), tag, line + i * kChunk);
        for (int64_t i = first; i < end; ++i)
          hn::Store(pick(from.row<float>(i - first) + start), tag, line + i * kChunk);
        for (int64_t i = end; i < length; ++i) hn::Store(hn::Zero(tag), tag, line + i * kChunk);
      };
      if (hn::AllTrue(integers, hn::Eq(places, hn::Iota(integers, 0)))) {
        fill([&](const float* pixel) HWY_ATTR { return hn::LoadU(tag, pixel); });
      } else if (extent.columns >= kWidth && firsts[kWidth - 1] + channel < start + kWidth) {
        const auto lanes = hn::IndicesFromVec(tag, places);
        fill([&](const float* pixel)
                 HWY_ATTR { return hn::TableLookupLanes(hn::LoadU(tag, pixel), lanes); });
      } else {
        fill([&](const float* pixel) HWY_ATTR { return hn::GatherIndex(tag, pixel, places); });
      }
    }
  }
}

/// Calls `Tile::run<size>(first, arguments...)` for a `size` that is known only at run time.
template <class Tile, int kSize = Tile::kMostSums, class... Arguments>
HWY_INLINE void run_tile(int64_t size, int64_t first, const Arguments&... arguments) {
  if constexpr (kSize > 1) {
    if (size < kSize) return run_tile<Tile, kSize - 1>(size, first, arguments...);
  }
  Tile::template run<kSize>(first, arguments...);
}

/// Covers `count` sums with tiles. The last two share what is left, since a small one has too few
/// sums in flight to fill the pipeline.
template <class Tile, class... Arguments>
HWY_INLINE void run_tiles(int64_t count, const Arguments&... arguments) {
  constexpr int64_t kMost = Tile::kMostSums;
  for (int64_t first = 0; first < count;) {
    const int64_t left = count - first;
    const int64_t size = left <= kMost ? left : std::min((left + 1) / 2, kMost);
    run_tile<Tile>(size, first, arguments...);
    first += size;
  }
}

template <class Reader>
struct FpropTile {
  static constexpr int kMostSums = Reader::kMostSums;

  template <int kPixels>
  static HWY_NOINLINE HWY_FLATTEN void run(int64_t first, const TermLines& terms,
                                           const Matrix& weights, const Matrix& results) {
    const Reader read(terms);
    Pixel sums[kPixels];
    TENFUSE_UNROLL
    for (int i = 0; i < kPixels; ++i) sums[i] = splat<Pixel>(0);
    const float* base = terms.base + first * terms.pixel_step;
    for (int64_t term = 0; term < std::ssize(terms.offsets); ++term) {
      const auto weight = load<Pixel>(weights.row<float>(term));
      const float* line = base + terms.offsets[term];
      TENFUSE_UNROLL
      for (int i = 0; i < kPixels; ++i) sums[i] = fma(read(line, i), weight, sums[i]);
    }
    const Matrix target = results.at(first, 0);
    TENFUSE_UNROLL
    for (int i = 0; i < kPixels; ++i) store(sums[i], target.row<float>(i));
  }
};

template <class Reader>
struct WgradTile {
  static constexpr int kMostSums = Reader::kMostSums;

  template <int kTerms>
  static HWY_NOINLINE HWY_FLATTEN void run(int64_t first, const TermLines& terms,
                                           const Matrix& grads, int64_t pixels,
                                           const Matrix& d_weights) {
    const Reader read(terms);
    Pixel sums[kTerms];
    const float* lines[kTerms];
    TENFUSE_UNROLL
    for (int i = 0; i < kTerms; ++i) {
      sums[i] = splat<Pixel>(0);
      lines[i] = terms.base + terms.offsets[first + i];
    }
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      const auto grad = load<Pixel>(grads.row<float>(pixel));
      TENFUSE_UNROLL
      for (int i = 0; i < kTerms; ++i) sums[i] = fma(read(lines[i], pixel), grad, sums[i]);
    }
    const Matrix target = d_weights.at(first, 0);
    TENFUSE_UNROLL
    for (int i = 0; i < kTerms; ++i)
      store(sums[i] + load<Pixel>(target.row<float>(i)), target.row<float>(i));
  }
};

template <class Reader>
void fprop(const TermLines& terms, const Matrix& weights, int64_t pixels, const Matrix& sums) {
  run_tiles<FpropTile<Reader>>(pixels, terms, weights, sums);
}

template <class Reader>
void wgrad(const TermLines& terms, const Matrix& grads, int64_t pixels, const Matrix& d_weights) {
  run_tiles<WgradTile<Reader>>(std::ssize(terms.offsets), terms, grads, pixels, d_weights);
}

template <class Reader>
constexpr ConvKernels kKernels = {std::is_same_v<Reader, SpreadReader> ? spread : nullptr,
                                  fprop<Reader>, wgrad<Reader>};

const ConvKernels& find_kernels(int64_t group_outputs) {
  if (group_outputs % kChunk == 0) return kKernels<BroadcastReader<kChunk>>;
  if (group_outputs % kLanes<float> == 0) return kKernels<BroadcastReader<kLanes<float>>>;
  return kKernels<SpreadReader>;
}

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

const ConvKernels& conv_kernels(int64_t group_outputs) {
  return TENFUSE_DISPATCH(find_kernels)(group_outputs);
}

}  // namespace tenfuse::cpu
#endif
