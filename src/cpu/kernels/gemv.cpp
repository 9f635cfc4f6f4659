// Micro-kernels for a B of few columns: dot products along k.

#include <array>
#include <utility>

#include "core/arithmetic.hpp"
#include "cpu/kernels/micro_kernel.hpp"
#include "cpu/kernels/targets.hpp"
#include "cpu/matrix.hpp"
#include "cpu/scratch.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/gemv.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/pack-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

// The sums, a vector of each row of A and one of B fit the registers.
[[maybe_unused]] constexpr int kWideRows = HWY_TARGET == HWY_AVX2 ? 3 : 4;
[[maybe_unused]] constexpr int kWideColumns = HWY_TARGET == HWY_AVX2 ? 4 : 6;
constexpr int kNarrowRows = 4;
constexpr int64_t kBytesAhead = 1024;

/// How a vector of products is read and added: B is packed in the type of the sums.
template <class Stored>
struct WidenedStep {
  using A = Stored;
  using B = Computed<Stored>;
  using V = Vector<B>;
  static HWY_INLINE V read(const auto* x) { return load_widened(x); }
  static HWY_INLINE V read(const auto* x, int64_t count) { return load_part(x, count); }
  static HWY_INLINE V multiply_add(V a, V b, V sum) { return hn::MulAdd(a, b, sum); }
};

#if HWY_TARGET == HWY_AVX3
struct PairedStep {
  using A = hwy::bfloat16_t;
  using B = A;
  using V = Vector<float>;
  static HWY_INLINE V read(const A* x) { return hn::BitCast(Tag<float>(), hn::LoadU(Tag<A>(), x)); }
  static HWY_INLINE V read(const A* x, int64_t count) {
    return hn::BitCast(Tag<float>(), hn::LoadN(Tag<A>(), x, count));
  }
  static HWY_INLINE V multiply_add(V a, V b, V sum) { return add_bfloat16_pairs(a, b, sum); }
};
#endif

#if HWY_TARGET != HWY_SCALAR
/// Adds each block of 128 bits to the first.
template <class D>
HWY_INLINE hn::Vec128<float> add_blocks(D tag, hn::Vec<D> x) {
  if constexpr (HWY_MAX_LANES_D(D) == 4) {
    return x;
  } else {
    const hn::Half<D> half;
    return add_blocks(half, hn::Add(hn::LowerHalf(half, x), hn::UpperHalf(half, x)));
  }
}

/// Half of the way to the totals of two vectors, which then take turns in units of `Unit`.
template <class Unit>
HWY_INLINE Vector<float> add_halves(Vector<float> first, Vector<float> second) {
  const Tag<Unit> tag;
  const auto a = hn::BitCast(tag, first), b = hn::BitCast(tag, second);
  return hn::Add(hn::BitCast(Tag<float>(), hn::InterleaveLower(tag, a, b)),
                 hn::BitCast(Tag<float>(), hn::InterleaveUpper(tag, a, b)));
}
#endif

/// The sum of the lanes of each of four vectors. Floats share their shuffles.
template <class T>
HWY_INLINE void add_up_four(const Vector<T>* x, T* totals) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (std::is_same_v<T, float>) {
    const auto blocks =
        add_halves<double>(add_halves<float>(x[0], x[1]), add_halves<float>(x[2], x[3]));
    return hn::StoreU(add_blocks(Tag<T>(), blocks), hn::Full128<T>(), totals);
  }
#endif
  TENFUSE_UNROLL
  for (int i = 0; i < 4; ++i) totals[i] = hn::ReduceSum(Tag<T>(), x[i]);
}

/// Each dot product is summed in `kChains` vectors, which take turns.
template <class Step, int kRows, int kColumns, int kChains>
class Dots {
 public:
  using T = Computed<typename Step::A>;
  static constexpr int kCount = round_up(kRows * kColumns, 4);

  HWY_INLINE explicit Dots(const Tile& tile)
      : a_(tile.a), a_step_(tile.a_step), b_(tile.b), b_step_(tile.b_step) {
    TENFUSE_UNROLL
    for (int i = 0; i < kChains * kCount; ++i) sums_[i] = hn::Zero(Tag<T>());
  }

  /// A whole vector's, unless a count is given.
  HWY_INLINE void add_products(int chain, int64_t k, auto... count) {
    Vector<T> left[kRows];
    TENFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      left[row] =
          Step::read(reinterpret_cast<const typename Step::A*>(a_ + row * a_step_) + k, count...);
    }
    TENFUSE_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const Vector<T> right = Step::read(
          reinterpret_cast<const typename Step::B*>(b_ + column * b_step_) + k, count...);
      TENFUSE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Vector<T>& sum = sums_[chain * kCount + row * kColumns + column];
        sum = Step::multiply_add(left[row], right, sum);
      }
    }
  }

  /// Writes `kCount` totals, row by row.
  HWY_INLINE void add_up(T* totals) {
    TENFUSE_UNROLL
    for (int i = kCount; i < kChains * kCount; ++i)
      sums_[i % kCount] = hn::Add(sums_[i % kCount], sums_[i]);
    TENFUSE_UNROLL
    for (int i = 0; i < kCount; i += 4) add_up_four(sums_ + i, totals + i);
  }

 private:
  const std::byte* a_;
  int64_t a_step_;
  const std::byte* b_;
  int64_t b_step_;
  Vector<T> sums_[kChains * kCount];
};

/// `kWidth` is the family's.
template <class Step, int kWidth, int kRows, int kColumns>
HWY_FLATTEN void multiply_dots(const Tile& tile) {
  using Stored = typename Step::A;
  using T = Computed<Stored>;
  constexpr int kChains = kColumns == 1 ? 2 : 1;
  constexpr int64_t kEach = kLanes<typename Step::B>, kStep = kChains * kEach;
  Dots<Step, kRows, kColumns, kChains> dots(tile);
  const int64_t depth = tile.depth, whole = depth / kStep * kStep;
  const int64_t lead = std::min<int64_t>(kBytesAhead / sizeof(Stored), whole);
  // A hardware prefetcher starts anew on each row and each page. This goes on into the next tile.
  const std::byte* coming = tile.a + lead * sizeof(Stored);
  int64_t coming_step = tile.a_step, k = 0;
  const bool fetches = tile.ahead_step != 0;
  for (; k < whole; k += kStep) {
    if (k == whole - lead) {
      coming = tile.ahead;
      coming_step = tile.ahead_step;
    }
    TENFUSE_UNROLL
    for (int chain = 0; chain < kChains; ++chain, coming += kEach * sizeof(Stored)) {
      const int64_t at = k + chain * kEach;
      if (fetches && at * sizeof(Stored) % kCacheLine == 0) {
        TENFUSE_UNROLL
        for (int row = 0; row < kRows; ++row) __builtin_prefetch(coming + row * coming_step);
      }
      dots.add_products(chain, at);
    }
  }
#pragma GCC unroll 1
  for (; k < depth; k += kEach) dots.add_products(0, k, std::min(depth - k, kEach));
  T totals[dots.kCount];
  dots.add_up(totals);
  TENFUSE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    TENFUSE_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      T sum = totals[row * kColumns + column];
      if (tile.partial != nullptr)
        sum += reinterpret_cast<const T*>(tile.partial)[row * kWidth + column];
      reinterpret_cast<T*>(tile.result + row * tile.result_step)[column] = sum;
    }
  }
}

/// A low tile is rare, so it goes row by row, with the same sums.
template <class Step, int kWidth, int kRows, int kColumns>
void multiply_by_rows(const Tile& whole) {
  // Volatile, so that each height does not get an inlined copy.
  const volatile TileKernel multiply = multiply_dots<Step, kWidth, 1, kColumns>;
  Tile tile = whole;
  for (int row = 0; row < kRows; ++row, tile.a += tile.a_step, tile.result += tile.result_step) {
    if (row > 0 && tile.partial != nullptr)
      tile.partial += kWidth * sizeof(Computed<typename Step::A>);
    multiply(tile);
  }
}

template <class Step, int kHeight, int kWidth, size_t kIndex>
constexpr TileKernel dot_tile() {
  constexpr int kRows = kIndex / kWidth + 1, kColumns = kIndex % kWidth + 1;
  if constexpr (kRows == 1 || kRows == kHeight) {
    return multiply_dots<Step, kWidth, kRows, kColumns>;
  } else {
    return multiply_by_rows<Step, kWidth, kRows, kColumns>;
  }
}

template <class Step, DType kDType, int kHeight = kNarrowRows, int kWidth = 1>
const MicroKernel& dot_family() {
  static constexpr auto kTiles = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{dot_tile<Step, kHeight, kWidth, kIndex>()...};
  }
  (std::make_index_sequence<kHeight * kWidth>());
  constexpr double kEach = kLanes<typename Step::B>;
  constexpr bool kIsPaired = sizeof(typename Step::B) == 2;
  constexpr double kWideSpeed = (kIsPaired ? 2 : 1.6) * kEach;
  static constexpr MicroKernel kKernel = {
      .instruction = kIsPaired ? "dot products by vdpbf16ps" : "dot products",
      .a_dtype = kDType,
      .b_dtype = kIsPaired ? kDType : compute_type(kDType),
      .rows = kHeight,
      .vectors = kWidth,
      .lanes = 1,
      .runs_along_k = true,
      .speed = kWidth == 1 ? kEach : kWideSpeed,
      .tiles = kTiles.data()};
  return kKernel;
}

const MicroKernel& find_gemv_kernel(DType dtype) {
  if (dtype == DType::Float16) return dot_family<WidenedStep<hwy::float16_t>, DType::Float16>();
  if (dtype == DType::BFloat16) return dot_family<WidenedStep<hwy::bfloat16_t>, DType::BFloat16>();
  if (dtype == DType::Float64) return dot_family<WidenedStep<double>, DType::Float64>();
  if (dtype == DType::Int64) return dot_family<WidenedStep<uint64_t>, DType::Int64>();
  return is_floating(dtype) ? dot_family<WidenedStep<float>, DType::Float32>()
                            : dot_family<WidenedStep<uint32_t>, DType::Int32>();
}

const MicroKernel* find_wide_gemv_kernel([[maybe_unused]] DType dtype) {
#if HWY_TARGET == HWY_AVX3
  // Intel's cores have AMX, beside which the cost model is fitted to the widening kernel.
  if (dtype == DType::BFloat16 && hardware().features.avx512_bf16 && hardware().features.is_amd)
    return &dot_family<PairedStep, DType::BFloat16, kWideRows, kWideColumns>();
#endif
#if HWY_TARGET != HWY_SCALAR
  if (dtype == DType::Float32)
    return &dot_family<WidenedStep<float>, DType::Float32, kWideRows, kWideColumns>();
  if (dtype == DType::BFloat16)
    return &dot_family<WidenedStep<hwy::bfloat16_t>, DType::BFloat16, kWideRows, kWideColumns>();
#endif
  return nullptr;
}

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

const MicroKernel& gemv_micro_kernel(DType dtype) {
  return TENFUSE_DISPATCH(find_gemv_kernel)(dtype);
}

const MicroKernel* wide_gemv_micro_kernel(DType dtype) {
  return TENFUSE_DISPATCH(find_wide_gemv_kernel)(dtype);
}

}  // namespace tenfuse::cpu
#endif
