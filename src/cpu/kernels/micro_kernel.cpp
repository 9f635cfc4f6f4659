// The GEMM's micro-kernels. One loop serves every dtype; a `Step` says what a multiply-add is.

#include <array>
#include <utility>

#include "core/arithmetic.hpp"
#include "cpu/kernels/micro_kernel.hpp"
#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/micro_kernel.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/pack-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

// 6 rows x 4 vectors: 24 accumulators, 4 of B and 1 broadcast of A fit the 32 registers of AVX-512
// and NEON. 6 x 2 does the same for 16 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_SCALAR ? 2 : 4;

template <class T>
struct PlainStep {
  using Word = T;
  static constexpr int kRows = std::is_integral_v<T> ? 4 : kTileRows;
  static constexpr int kVectors = std::is_integral_v<T> ? 2 : kTileVectors;
  static HWY_INLINE Vector<T> multiply_add(Vector<T> a, Vector<T> b, Vector<T> sum) {
    return hn::MulAdd(a, b, sum);
  }
};

/// Intel's cores do not bring B from the second-level cache by themselves as fast as AVX-512 uses
/// it.
struct SingleStep : PlainStep<float> {
  static constexpr int kBytesAhead = HWY_TARGET == HWY_AVX3 ? 2048 : 0;
};

template <class Stored>
struct RowStep : PlainStep<Computed<Stored>> {
  using StoredB = Stored;
  static constexpr int kRows = 1, kVectors = 8;
};

// The instructions below are beyond their target's baseline, so the compiler is not told of them.
#if HWY_TARGET == HWY_AVX3
struct Bfloat16Step {
  using Word = float;
  using HalfWord = hwy::bfloat16_t;
  static constexpr int kRows = kTileRows, kVectors = kTileVectors;
  static HWY_INLINE Vector<float> multiply_add(Vector<float> a, Vector<float> b,
                                               Vector<float> sum) {
    return add_bfloat16_pairs(a, b, sum);
  }
};

/// VNNI multiplies unsigned bytes by signed ones. Flipping B's top bit gives it the other
/// signedness than A, and moves it by 128, which `correction` takes back out for a row of A.
template <class Byte>
struct NativeByteStep {
  using Word = int32_t;
  using V = Vector<int32_t>;
  static constexpr int kRows = kTileRows, kVectors = kTileVectors;

  static HWY_INLINE V prepare_b(V b) { return hn::Xor(b, hn::Set(Tag<Word>(), -0x7F7F7F80)); }
  static HWY_INLINE V multiply_add(V a, V b, V sum) {
    if constexpr (std::is_signed_v<Byte>) std::swap(a.raw, b.raw);
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
  static HWY_INLINE V correction(const std::byte* a, int64_t depth) {
    const Tag<Word> tag;
    V sum = hn::Zero(tag);
    for (int64_t i = 0; i < depth; i += kLanes<Word>) {
      const V words = hn::LoadN(tag, reinterpret_cast<const Word*>(a) + i, depth - i);
      sum = multiply_add(words, prepare_b(hn::Zero(tag)), sum);
    }
    return hn::Neg(hn::SumOfLanes(tag, sum));
  }
};
#elif HWY_TARGET == HWY_NEON_WITHOUT_AES
#if defined(__ARM_FEATURE_DOTPROD)
#define TENFUSE_ALLOW_DOT ""
#else
#define TENFUSE_ALLOW_DOT ".arch armv8.2-a+dotprod\n"
#endif

template <class Byte>
struct NativeByteStep {
  using Word = int32_t;
  using V = Vector<int32_t>;
  static constexpr int kRows = kTileRows, kVectors = kTileVectors;

  static HWY_INLINE V multiply_add(V a, V b, V sum) {
    if constexpr (std::is_signed_v<Byte>) {
      asm(TENFUSE_ALLOW_DOT " sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
    } else {
      asm(TENFUSE_ALLOW_DOT " udot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
    }
    return sum;
  }
};
#endif

#if HWY_TARGET != HWY_SCALAR
template <class Byte>
struct ByteStep {
  using Word = std::conditional_t<std::is_signed_v<Byte>, int32_t, uint32_t>;
  using V = Vector<Word>;
  static constexpr int kRows = 4, kVectors = 2;
  static HWY_INLINE V multiply_add(V a, V b, V sum) {
    const Tag<Byte> bytes;
    return hn::SumOfMulQuadAccumulate(Tag<Word>(), hn::BitCast(bytes, a), hn::BitCast(bytes, b),
                                      sum);
  }
};
#endif

/// A tile's sums. GCC keeps them in registers only if every loop over them is fully unrolled.
template <class Step, int kRows, int kVectors>
class Accumulators {
 public:
  using Word = typename Step::Word;
  using V = Vector<Word>;
  static constexpr bool kShiftsB = requires { &Step::prepare_b; };

  HWY_INLINE explicit Accumulators(const Tile& tile) {
    TENFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      V start = hn::Zero(Tag<Word>());
      if constexpr (kShiftsB) start = Step::correction(tile.a + row * tile.a_step, tile.depth);
      TENFUSE_UNROLL
      for (int i = 0; i < kVectors; ++i) sums_[row][i] = start;
    }
  }

  /// Adds the product of a column of A and a row of B. Only `kBytes` of A's words are read.
  template <size_t kBytes = sizeof(Word)>
  HWY_INLINE void add_outer_product(const std::byte* a, int64_t a_step, const std::byte* b) {
    V right[kVectors];
    TENFUSE_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (requires { typename Step::StoredB; }) {
        right[i] =
            load_widened(reinterpret_cast<const typename Step::StoredB*>(b) + i * kLanes<Word>);
      } else {
        right[i] = hn::LoadU(Tag<Word>(), reinterpret_cast<const Word*>(b) + i * kLanes<Word>);
      }
      if constexpr (requires {
                      requires Step::kBytesAhead >
                      0;
                    })
        __builtin_prefetch(b + Step::kBytesAhead + i * sizeof(V));
      if constexpr (kShiftsB) right[i] = Step::prepare_b(right[i]);
    }
    TENFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Word word = 0;
      std::memcpy(&word, a + row * a_step, kBytes);
      const V left = hn::Set(Tag<Word>(), word);
      TENFUSE_UNROLL
      for (int i = 0; i < kVectors; ++i)
        sums_[row][i] = Step::multiply_add(left, right[i], sums_[row][i]);
    }
  }

  HWY_INLINE void add(const std::byte* partial, int64_t step) {
    TENFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto* words = reinterpret_cast<const Word*>(partial + row * step);
      TENFUSE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        sums_[row][i] = hn::Add(sums_[row][i], hn::LoadU(Tag<Word>(), words + i * kLanes<Word>));
      }
    }
  }

  HWY_INLINE void store(std::byte* result, int64_t step) const {
    TENFUSE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      auto* words = reinterpret_cast<Word*>(result + row * step);
      TENFUSE_UNROLL
      for (int i = 0; i < kVectors; ++i)
        hn::StoreU(sums_[row][i], Tag<Word>(), words + i * kLanes<Word>);
    }
  }

 private:
  V sums_[kRows][kVectors];
};

template <int kRows>
HWY_INLINE void prefetch_rows(const std::byte* first, int64_t step) {
  TENFUSE_UNROLL
  for (int row = 0; row < kRows; ++row) __builtin_prefetch(first + row * step, 0, 2);
}

template <class Step>
constexpr bool kHasHalves = requires {
  typename Step::HalfWord;
};

template <class Step, int kRows, int kVectors>
HWY_FLATTEN void multiply_tile(const Tile& tile) {
  constexpr int64_t kWord = sizeof(typename Step::Word);
  constexpr int64_t kPartialStep = Step::kVectors * sizeof(Vector<typename Step::Word>);
  const int64_t a_step = tile.a_step, b_step = tile.b_step;
  const std::byte *a = tile.a, *b = tile.b, *ahead = tile.ahead;
  Accumulators<Step, kRows, kVectors> sums(tile);
  if (tile.partial != nullptr) prefetch_rows<ceil_div(kRows * kPartialStep, 64)>(tile.partial, 64);

  const bool has_half = kHasHalves<Step> && tile.ends_in_half_word;
  const int64_t depth = tile.depth - has_half;
  for (int64_t runs = depth / kWordsPerFetch; runs > 0; --runs) {
    prefetch_rows<kRows>(ahead, tile.ahead_step);
    ahead += tile.ahead_advance;
#pragma GCC unroll 4
    for (int64_t i = 0; i < kWordsPerFetch; ++i, a += kWord, b += b_step)
      sums.add_outer_product(a, a_step, b);
  }
#pragma GCC unroll 1
  for (int64_t rest = depth % kWordsPerFetch; rest > 0; --rest, a += kWord, b += b_step) {
    sums.add_outer_product(a, a_step, b);
  }
  if (has_half) sums.template add_outer_product<kWord / 2>(a, a_step, b);
  if (tile.partial != nullptr) sums.add(tile.partial, kPartialStep);
  sums.store(tile.result, tile.result_step);
}

template <class Step>
HWY_FLATTEN void spin(int64_t rounds) {
  using Word = typename Step::Word;
  constexpr int kCount = Step::kRows * Step::kVectors;
  static const volatile Word unknown =
      std::is_integral_v<Word> ? Word{3} : static_cast<Word>(1e-30);
  const Vector<Word> factor = hn::Set(Tag<Word>(), Word{unknown});
  Vector<Word> sums[kCount];
  TENFUSE_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] = hn::Iota(Tag<Word>(), static_cast<Word>(i) + 1);
  for (int64_t round = 0; round < rounds; ++round) {
    TENFUSE_UNROLL
    for (int i = 0; i < kCount; ++i) sums[i] = Step::multiply_add(sums[i], factor, sums[i]);
  }
  TENFUSE_UNROLL
  for (int i = 1; i < kCount; ++i) sums[0] = hn::Add(sums[0], sums[i]);
  [[maybe_unused]] const volatile Word used = hn::ReduceSum(Tag<Word>(), sums[0]);
}

template <class Step, size_t... kIndex>
constexpr std::array<TileKernel, sizeof...(kIndex)> tiles_of(std::index_sequence<kIndex...>) {
  return {multiply_tile<Step, kIndex / Step::kVectors + 1, kIndex % Step::kVectors + 1>...};
}

/// `per_cycle` is how many steps a core does in a cycle.
template <class Step, DType kDType, DType kBDType = kDType>
const MicroKernel& family(const char* instruction, double per_cycle) {
  using Word = typename Step::Word;
  constexpr int kGroup = sizeof(Word) / itemsize(kDType);
  static constexpr auto kTiles =
      tiles_of<Step>(std::make_index_sequence<Step::kRows * Step::kVectors>());
  static const MicroKernel kernel = {.instruction = instruction,
                                     .a_dtype = kDType,
                                     .b_dtype = kBDType,
                                     .group = kGroup,
                                     .rows = Step::kRows,
                                     .vectors = Step::kVectors,
                                     .lanes = kLanes<Word>,
                                     .reads_half_words = kHasHalves<Step>,
                                     .speed = per_cycle * kLanes<Word> * kGroup,
                                     .tiles = kTiles.data(),
                                     .spin = spin<Step>};
  return kernel;
}

template <class Byte>
const MicroKernel& byte_family() {
  [[maybe_unused]] constexpr DType kDType = dtype_of<Byte>;
#if HWY_TARGET == HWY_AVX3
  if (hardware().features.avx512_vnni) return family<NativeByteStep<Byte>, kDType>("vpdpbusd", 1.7);
#elif HWY_TARGET == HWY_NEON_WITHOUT_AES
  if (hardware().features.neon_dot) return family<NativeByteStep<Byte>, kDType>("dot", 2);
#endif
#if HWY_TARGET == HWY_SCALAR
  return family<PlainStep<uint32_t>, DType::Int32>("multiply", 1);
#else
  return family<ByteStep<Byte>, kDType>("widening multiply", 0.6);
#endif
}

const MicroKernel& find_vector_kernel(DType dtype) {
#if HWY_TARGET == HWY_AVX3
  if (dtype == DType::BFloat16 && hardware().features.avx512_bf16) {
    return family<Bfloat16Step, DType::BFloat16>("vdpbf16ps", 2);
  }
#endif
  if (dtype == DType::Int8) return byte_family<int8_t>();
  if (dtype == DType::UInt8) return byte_family<uint8_t>();
  if (dtype == DType::Int32) return family<PlainStep<uint32_t>, DType::Int32>("multiply", 1);
  if (dtype == DType::Int64) return family<PlainStep<uint64_t>, DType::Int64>("multiply", 0.3);
  if (dtype == DType::Float64) return family<PlainStep<double>, DType::Float64>("multiply-add", 2);
  return family<SingleStep, DType::Float32>("multiply-add", 2);
}

const MicroKernel& find_row_kernel(DType dtype) {
  constexpr DType kSingle = DType::Float32;
  if (dtype == DType::Float16)
    return family<RowStep<hwy::float16_t>, kSingle, DType::Float16>("multiply-add", 1);
  if (dtype == DType::BFloat16)
    return family<RowStep<hwy::bfloat16_t>, kSingle, DType::BFloat16>("multiply-add", 1);
  if (dtype == DType::Float64) return family<RowStep<double>, DType::Float64>("multiply-add", 1);
  return is_floating(dtype) ? family<RowStep<float>, kSingle>("multiply-add", 1)
                            : find_vector_kernel(dtype);
}

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

const MicroKernel& vector_micro_kernel(DType dtype) {
  return TENFUSE_DISPATCH(find_vector_kernel)(dtype);
}

const MicroKernel& row_micro_kernel(DType dtype) {
  return TENFUSE_DISPATCH(find_row_kernel)(dtype);
}

}  // namespace tenfuse::cpu
#endif
