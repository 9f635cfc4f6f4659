// Micro-kernels for a B of few columns: dot products along k, with A widened in registers.

#include <array>
#include <utility>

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

/// Each dot product is summed in `kChains` vectors, which take turns.
template <class Stored, int kRows, int kColumns, int kChains>
class Dots {
 public:
  using T = Computed<Stored>;

  HWY_INLINE explicit Dots(const Tile& tile)
      : a_(tile.a), a_step_(tile.a_step), b_(tile.b), b_step_(tile.b_step) {
    TENFUSE_UNROLL
    for (int i = 0; i < kChains * kRows * kColumns; ++i) sums_[i] = hn::Zero(Tag<T>());
  }

  template <class Read>
  HWY_INLINE void add_products(int chain, int64_t k, const Read& read) {
    Vector<T> left[kRows];
    TENFUSE_UNROLL
    for (int row = 0; row < kRows; ++row)
      left[row] = read(reinterpret_cast<const Stored*>(a_ + row * a_step_) + k);
    TENFUSE_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const Vector<T> right = read(reinterpret_cast<const T*>(b_ + column * b_step_) + k);
      TENFUSE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Vector<T>& sum = sums_[(row * kColumns + column) * kChains + chain];
        sum = hn::MulAdd(left[row], right, sum);
      }
    }
  }

  HWY_INLINE T total(int row, int column) const {
    const Vector<T>* chains = sums_ + (row * kColumns + column) * kChains;
    return hn::ReduceSum(Tag<T>(), kChains == 1 ? chains[0] : hn::Add(chains[0], chains[1]));
  }

 private:
  const std::byte* a_;
  int64_t a_step_;
  const std::byte* b_;
  int64_t b_step_;
  Vector<T> sums_[kChains * kRows * kColumns];
};

/// `kWidth` is the family's.
template <class Stored, int kWidth, int kRows, int kColumns>
HWY_FLATTEN void multiply_dots(const Tile& tile) {
  using T = Computed<Stored>;
  constexpr int kChains = kColumns == 1 ? 2 : 1;
  constexpr int64_t kStep = kChains * kLanes<T>;
  Dots<Stored, kRows, kColumns, kChains> dots(tile);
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
    for (int chain = 0; chain < kChains; ++chain, coming += kLanes<T> * sizeof(Stored)) {
      const int64_t at = k + chain * kLanes<T>;
      if (fetches && at * sizeof(Stored) % kCacheLine == 0) {
        TENFUSE_UNROLL
        for (int row = 0; row < kRows; ++row) __builtin_prefetch(coming + row * coming_step);
      }
      dots.add_products(chain, at, [](const auto* x) HWY_ATTR { return load_widened(x); });
    }
  }
#pragma GCC unroll 1
  for (; k < depth; k += kLanes<T>) {
    const int64_t count = std::min(depth - k, kLanes<T>);
    dots.add_products(0, k, [&](const auto* x) HWY_ATTR { return load_part(x, count); });
  }
  TENFUSE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    TENFUSE_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      T sum = dots.total(row, column);
      if (tile.partial != nullptr)
        sum += reinterpret_cast<const T*>(tile.partial)[row * kWidth + column];
      reinterpret_cast<T*>(tile.result + row * tile.result_step)[column] = sum;
    }
  }
}

/// A low tile is rare, so it goes row by row, with the same sums.
template <class Stored, int kWidth, int kRows, int kColumns>
void multiply_by_rows(const Tile& whole) {
  // Volatile, so that each height does not get an inlined copy.
  const volatile TileKernel multiply = multiply_dots<Stored, kWidth, 1, kColumns>;
  Tile tile = whole;
  for (int row = 0; row < kRows; ++row, tile.a += tile.a_step, tile.result += tile.result_step) {
    if (row > 0 && tile.partial != nullptr) tile.partial += kWidth * sizeof(Computed<Stored>);
    multiply(tile);
  }
}

template <class Stored, int kHeight, int kWidth, size_t kIndex>
constexpr TileKernel dot_tile() {
  constexpr int kRows = kIndex / kWidth + 1, kColumns = kIndex % kWidth + 1;
  if constexpr (kRows == 1 || kRows == kHeight) {
    return multiply_dots<Stored, kWidth, kRows, kColumns>;
  } else {
    return multiply_by_rows<Stored, kWidth, kRows, kColumns>;
  }
}

template <class Stored, DType kDType, int kHeight, int kWidth>
const MicroKernel& dot_family() {
  static constexpr auto kTiles = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{dot_tile<Stored, kHeight, kWidth, kIndex>()...};
  }
  (std::make_index_sequence<kHeight * kWidth>());
  constexpr double kEach = kLanes<Computed<Stored>>;
  static constexpr MicroKernel kKernel = {.instruction = "dot products",
                                          .a_dtype = kDType,
                                          .b_dtype = compute_type(kDType),
                                          .rows = kHeight,
                                          .vectors = kWidth,
                                          .lanes = 1,
                                          .runs_along_k = true,
                                          .speed = kWidth == 1 ? kEach : 1.6 * kEach,
                                          .tiles = kTiles.data()};
  return kKernel;
}

const MicroKernel& find_gemv_kernel(DType dtype) {
  if (dtype == DType::Float16) return dot_family<hwy::float16_t, DType::Float16, kNarrowRows, 1>();
  if (dtype == DType::BFloat16)
    return dot_family<hwy::bfloat16_t, DType::BFloat16, kNarrowRows, 1>();
  if (dtype == DType::Float64) return dot_family<double, DType::Float64, kNarrowRows, 1>();
  if (dtype == DType::Int64) return dot_family<uint64_t, DType::Int64, kNarrowRows, 1>();
  return is_floating(dtype) ? dot_family<float, DType::Float32, kNarrowRows, 1>()
                            : dot_family<uint32_t, DType::Int32, kNarrowRows, 1>();
}

const MicroKernel* find_wide_gemv_kernel([[maybe_unused]] DType dtype) {
#if HWY_TARGET != HWY_SCALAR
  if (dtype == DType::Float32) return &dot_family<float, DType::Float32, kWideRows, kWideColumns>();
  if (dtype == DType::BFloat16)
    return &dot_family<hwy::bfloat16_t, DType::BFloat16, kWideRows, kWideColumns>();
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
