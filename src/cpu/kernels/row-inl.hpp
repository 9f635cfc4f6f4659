// Highway's kind of include guard: it lets this file in once for each target.
#if defined(TENFUSE_CPU_KERNELS_ROW_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENFUSE_CPU_KERNELS_ROW_INL
#undef TENFUSE_CPU_KERNELS_ROW_INL
#else
#define TENFUSE_CPU_KERNELS_ROW_INL
#endif

#include <algorithm>

#include "cpu/kernels/pack-inl.hpp"
#include "cpu/matrix.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {

/// A sum runs in the compute type for this many steps, and is then added to a wider total.
inline constexpr int64_t kStepsPerSum = 128;

template <class P>
HWY_INLINE double sum_of_lanes(const P& pack) {
  auto sum = pack.part[0];
  for (int i = 1; i < P::kParts; ++i) sum = hn::Add(sum, pack.part[i]);
  return hn::ReduceSum(Tag<typename P::Lane>(), sum);
}

/// A dense row, taken a pack at a time. The last pack may reach past its end.
template <class Stored>
struct Row {
  using T = Computed<Stored>;
  using P = WidePack<T>;

  HWY_INLINE Row(const Matrix& matrix, Extent extent, int64_t row)
      : data(matrix.row<Stored>(row)),
        next(matrix.row<Stored>(std::min(row + 1, extent.rows - 1))),
        size(extent.columns) {}

  HWY_INLINE P read(int64_t i, T padding) const {
    if (HWY_LIKELY(i + P::kSize <= size)) return load<P>(data + i);
    return load_first<P>(data + i, size - i, padding);
  }

  HWY_INLINE void write(int64_t i, const P& value) const {
    if (HWY_LIKELY(i + P::kSize <= size)) return store(value, data + i);
    store_first(value, data + i, size - i);
  }

  /// Memory is busy only in a row's first and last pass, unless the others fetch ahead.
  static HWY_INLINE void prefetch(const Stored* pack) {
    for (size_t offset = 0; offset < P::kSize * sizeof(Stored); offset += 64) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(pack) + offset, 0, 2);
    }
  }

  Stored* data;
  const Stored* next;
  int64_t size;
};

}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
