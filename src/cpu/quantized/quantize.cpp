// Finds the blocks that have the least squared error, by trying scales near the plain choice.
//
// The groups of 256 weights lie side by side, so that each loop over them is a vector's. No loop
// reorders a sum, and so every machine finds the same blocks.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/arithmetic.hpp"
#include "core/block_layout.hpp"
#include "core/fail.hpp"
#include "core/narrow_float.hpp"
#include "cpu/matrix.hpp"
#include "cpu/operations.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int kSpan = 256;
constexpr int64_t kTaskSpans = 64;
/// The largest weight is tried at this many places on either side of the last level.
constexpr int kTrials = 9;
constexpr float kLargestHalf = 65504;

/// To the nearest integer, for values below 2²².
float rounded(float value) { return (value + 0x1.8p23f) - 0x1.8p23f; }
float inverse_of(float value) { return std::abs(value) > 1e-38f ? 1 / value : 0; }
float limited(float value, float low, float high) { return std::min(std::max(value, low), high); }

template <QuantFormat kFormat>
class SpanQuantizer {
 public:
  /// `values` has a whole span.
  explicit SpanQuantizer(const float* values) {
    for (int i = 0; i < kSpan; ++i) x_[i % kLayout.group][i / kLayout.group] = values[i];
    if constexpr (kLayout.scale == BlockScale::Exponent) {
      choose_exponents();
    } else if constexpr (kLayout.group_scales == GroupScales::None) {
      best_ = fitted();
      for (float& scale : best_.scale) scale = as_half(scale);
    } else {
      choose_group_scales(fitted());
    }
  }

  void write(std::byte* blocks, int64_t count) const {
    std::memset(blocks, 0, count * kLayout.bytes);
    for (int group = 0; group < count * kLayout.groups(); ++group) {
      auto* block = reinterpret_cast<uint8_t*>(blocks) + group / kLayout.groups() * kLayout.bytes;
      const float inverse = inverse_of(best_.scale[group]);
      for (int i = 0; i < kLayout.group; ++i) {
        const int weight = group % kLayout.groups() * kLayout.group + i;
        const int code = code_of(level_near((x_[i][group] + best_.minimum[group]) * inverse));
        put(block, kLayout.low, weight, code);
        if constexpr (kLayout.high.bits > 0)
          put(block, kLayout.high, weight, code >> kLayout.low.bits);
      }
      write_scales(block, group);
    }
  }

 private:
  static constexpr BlockLayout kLayout = layout_of(kFormat);
  static constexpr int kGroups = kSpan / kLayout.group;
  static constexpr bool kHasMinima = kLayout.group_scales == GroupScales::SixBitsWithMinima;
  static constexpr int kCodes = 1 << (kLayout.low.bits + kLayout.high.bits);
  /// -128 stays unused, as other readers may negate a level.
  static constexpr float kLowest = kLayout.levels == Levels::Signed ? -127 : -kLayout.zero;
  static constexpr float kHighest =
      kLayout.levels == Levels::Signed ? 127 : kCodes - 1 - kLayout.zero;

  using PerGroup = std::array<float, kGroups>;

  struct Choice {
    PerGroup scale{};
    PerGroup minimum{};
    /// Only to compare choices.
    PerGroup error = filled(std::numeric_limits<float>::infinity());

    void take_better(const Choice& other) {
      for (int g = 0; g < kGroups; ++g) {
        const bool is_better = other.error[g] < error[g];
        scale[g] = is_better ? other.scale[g] : scale[g];
        minimum[g] = is_better ? other.minimum[g] : minimum[g];
        error[g] = is_better ? other.error[g] : error[g];
      }
    }
  };

  static PerGroup filled(float value) {
    PerGroup all;
    all.fill(value);
    return all;
  }

  static float as_half(float scale) {
    if (!(std::abs(scale) <= kLargestHalf))
      throw InvalidArgument(concat("a value beyond the range of ", kLayout.name));
    return decode_narrow_float(encode_narrow_float(scale, DType::Float16), DType::Float16);
  }

  static float level_near(float value) {
    if constexpr (kLayout.levels == Levels::E2M1) {
      const float size = std::min(std::abs(value), 12.f);
      const float step = size < 4 ? 1 : size < 8 ? 2 : 4;
      return std::copysign(rounded(size / step) * step, value);
    }
    return rounded(limited(value, kLowest, kHighest));
  }

  static int code_of(float level) {
    if constexpr (kLayout.levels == Levels::E2M1) {
      int code = 0;
      while (static_cast<float>(kE2M1Magnitudes >> 4 * code & 15) < std::abs(level)) ++code;
      return level < 0 ? code + 8 : code;
    }
    return static_cast<int>(level) + kLayout.zero;
  }

  static void put(uint8_t* block, const BitField& field, int weight, int code) {
    block[field.byte_of(weight)] |= (code & field.mask()) << field.shift_of(weight);
  }

  /// Gives `choice` its errors, in units of `unit`.
  Choice judged(Choice choice, const PerGroup& unit) const {
    PerGroup inverse, error{};
    for (int g = 0; g < kGroups; ++g) inverse[g] = inverse_of(choice.scale[g]);
    for (const PerGroup& x : x_) {
      for (int g = 0; g < kGroups; ++g) {
        const float shifted = x[g] + choice.minimum[g];
        const float miss = (level_near(shifted * inverse[g]) * choice.scale[g] - shifted) * unit[g];
        error[g] += miss * miss;
      }
    }
    choice.error = error;
    return choice;
  }

  /// Each group's least and largest value, with 0 among them.
  std::array<PerGroup, 2> bounds() const {
    PerGroup low{}, high{};
    for (const PerGroup& x : x_) {
      for (int g = 0; g < kGroups; ++g) {
        low[g] = std::min(low[g], x[g]);
        high[g] = std::max(high[g], x[g]);
      }
    }
    return {low, high};
  }

  /// Rounds `(x - origin) * inverse` to levels, and fits a line through those by least squares.
  Choice line_through(const PerGroup& origin, const PerGroup& inverse) const {
    PerGroup levels{}, squares{}, products{}, values{};
    for (const PerGroup& x : x_) {
      for (int g = 0; g < kGroups; ++g) {
        const float level = level_near((x[g] - origin[g]) * inverse[g]);
        squares[g] += level * level;
        products[g] += level * x[g];
        if constexpr (kHasMinima) levels[g] += level;
        if constexpr (kHasMinima) values[g] += x[g];
      }
    }
    Choice line;
    for (int g = 0; g < kGroups; ++g) {
      line.scale[g] = products[g] * inverse_of(squares[g]);
      if constexpr (kHasMinima) {
        const float spread = kLayout.group * squares[g] - levels[g] * levels[g];
        const float slope =
            (kLayout.group * products[g] - levels[g] * values[g]) * inverse_of(spread);
        line.minimum[g] = std::max((slope * levels[g] - values[g]) / kLayout.group, 0.f);
        line.scale[g] = line.minimum[g] > 0 ? slope : line.scale[g];
      }
    }
    return line;
  }

  /// The best scales and minima, as if they needed no rounding.
  Choice fitted() const {
    const auto [low, high] = bounds();
    PerGroup unit;
    for (int g = 0; g < kGroups; ++g) {
      // Without minima, the largest weight takes the lowest level, which is the farthest from 0.
      unit[g] = inverse_of(kHasMinima ? high[g] - low[g] : -low[g] > high[g] ? low[g] : high[g]);
      as_half(std::max(-low[g], high[g]) / kReach);
    }
    Choice best;
    for (int trial = 0; trial <= 2 * kTrials; ++trial) {
      const float moved = 0.1f * static_cast<float>(trial % 2 == 0 ? trial / 2 : -(trial + 1) / 2);
      PerGroup inverse;
      for (int g = 0; g < kGroups; ++g)
        inverse[g] = unit[g] * ((kHasMinima ? kHighest : kLowest) + moved);
      best.take_better(judged(line_through(kHasMinima ? low : PerGroup{}, inverse), unit));
    }
    return best;
  }

  void choose_exponents() {
    const auto [low, high] = bounds();
    PerGroup unit;
    for (int g = 0; g < kGroups; ++g) unit[g] = inverse_of(std::max(-low[g], high[g]));
    for (const int below : {3, 2, 4}) {
      Choice trial;
      for (int g = 0; g < kGroups; ++g) {
        const int top = std::ilogb(std::max({-low[g], high[g], 0x1p-122f}));
        trial.scale[g] = std::ldexp(1.f, top - below);
      }
      best_.take_better(judged(trial, unit));
    }
  }

  /// Makes each a multiple of one float16, and tries the multiples on either side.
  void choose_group_scales(const Choice& ideal) {
    constexpr float kLeast = kHasMinima ? 0 : -128, kMost = kHasMinima ? 63 : 127;
    const auto unit_for = [](const PerGroup& all) {
      const float largest = std::ranges::max(all, {}, [](float each) { return std::abs(each); });
      return as_half(largest / (kHasMinima ? kMost : kLeast));
    };
    scale_unit_ = unit_for(ideal.scale);
    minimum_unit_ = unit_for(ideal.minimum);
    const auto near = [](const PerGroup& all, float unit, int moved) {
      PerGroup multiples;
      for (int g = 0; g < kGroups; ++g) {
        const float count = all[g] * inverse_of(unit) + static_cast<float>(moved);
        multiples[g] = unit * rounded(limited(count, kLeast, kMost));
      }
      return multiples;
    };
    for (const int scale_moved : {0, -1, 1}) {
      for (const int minimum_moved : {0, -1, 1}) {
        if (minimum_moved != 0 && !kHasMinima) continue;
        best_.take_better(judged({near(ideal.scale, scale_unit_, scale_moved),
                                  near(ideal.minimum, minimum_unit_, minimum_moved)},
                                 filled(1)));
      }
    }
  }

  void write_scales(uint8_t* block, int group) const {
    const auto put_half = [&](int skipped, float value) {
      const auto bits = static_cast<uint16_t>(encode_narrow_float(value, DType::Float16));
      std::memcpy(block + kLayout.scale_offset + skipped, &bits, sizeof(bits));
    };
    const auto multiple = [](float value, float unit) {
      return static_cast<int>(rounded(value * inverse_of(unit)));
    };
    uint8_t* groups = block + kLayout.group_offset;
    if constexpr (kLayout.scale == BlockScale::Exponent) {
      block[kLayout.scale_offset] = std::ilogb(best_.scale[group]) + 128;
    } else if constexpr (kLayout.group_scales == GroupScales::None) {
      put_half(0, best_.scale[group]);
    } else if constexpr (!kHasMinima) {
      put_half(0, scale_unit_);
      groups[group] = multiple(best_.scale[group], scale_unit_);
    } else {
      put_half(0, scale_unit_);
      put_half(2, minimum_unit_);
      const int counts[] = {multiple(best_.scale[group], scale_unit_),
                            multiple(best_.minimum[group], minimum_unit_)};
      for (int part = 0; part < 2; ++part) {
        groups[4 * part + group % 4] |= group < 4 ? counts[part] : counts[part] >> 4 << 6;
        if (group >= 4) groups[4 + group] |= (counts[part] & 15) << 4 * part;
      }
    }
  }

  /// The most times its block's scale that a weight can be.
  static constexpr float kReach =
      std::max(-kLowest, kHighest) * (kLayout.group_scales == GroupScales::None ? 1
                                      : kHasMinima                              ? 63
                                                                                : 128);

  std::array<PerGroup, kLayout.group> x_;
  Choice best_;
  float scale_unit_ = 0;
  float minimum_unit_ = 0;
};

template <QuantFormat kFormat>
void quantize_span(const float* values, std::byte* blocks, int64_t count) {
  SpanQuantizer<kFormat>(values).write(blocks, count);
}

}  // namespace

void quantize(const BlocksDesc& desc) {
  static constexpr auto kQuantizers =
      for_each_format([](auto format) { return &quantize_span<decltype(format)::value>; });
  const BlockLayout& layout = layout_of(desc.format);
  const int64_t weights = desc.values.shape.numel();
  const int64_t tasks = ceil_div(weights, kTaskSpans * kSpan);
  const Matrix source = Matrix::dense(desc.values.data(), desc.values.dtype, weights);
  const auto run_task = [&](int64_t task, int /*worker*/) {
    const int64_t end = std::min(weights, (task + 1) * kTaskSpans * kSpan);
    for (int64_t first = task * kTaskSpans * kSpan; first < end; first += kSpan) {
      std::array<float, kSpan> values{};
      const int64_t count = std::min<int64_t>(kSpan, end - first);
      copy_block(source.at(0, first), Matrix::dense(values.data(), DType::Float32, kSpan),
                 {1, count});
      if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
        throw InvalidArgument("NaN or an infinity");
      kQuantizers[static_cast<size_t>(desc.format)](
          values.data(), desc.blocks.data() + first / layout.size * layout.bytes,
          count / layout.size);
    }
  };
  parallel_for(tasks, workers_for(50 * static_cast<double>(weights), tasks), run_task);
}

}  // namespace tenfuse::cpu
