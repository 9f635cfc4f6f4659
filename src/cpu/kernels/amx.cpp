// Micro-kernels on Intel's tile registers. Tiles 0 to 3 are the sums, 4 and 5 hold A, and 6 and 7
// hold B; each is 16 rows of 16 words. They are written in assembly because GCC 12's intrinsics do
// not tell the compiler that they touch memory.

#include "cpu/hardware.hpp"
#include "cpu/kernels/micro_kernel.hpp"

namespace tenfuse::cpu {

#if defined(__x86_64__)
namespace {

constexpr int64_t kSide = 16;
constexpr int64_t kRowBytes = 64;
/// A step is short, so a panel's tiles share the fetching of the next.
constexpr int64_t kFetchedRows = 4;
/// How early A and B are brought into the first-level cache.
constexpr int64_t kStepsAhead = 2;

void configure_tiles() {
  struct alignas(64) Configuration {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Configuration kConfiguration;
  asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
}

void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
void load_tile(const std::byte* data, int64_t step) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(data), "r"(step), "i"(kTile) : "memory");
}

/// For data that is read once: it does not push A out of the first-level cache.
template <int kTile>
void stream_tile(const std::byte* data, int64_t step) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(data), "r"(step), "i"(kTile) : "memory");
}

/// A tile register is not renamed, so its load waits for its last use, and must then be quick.
template <int kRows, bool kWide>
[[gnu::always_inline]] inline void fetch_rows(const std::byte* data, int64_t step) {
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row, data += step) {
    __builtin_prefetch(data);
    if (kWide) __builtin_prefetch(data + kRowBytes);
  }
}

template <int kTile>
void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <DType kDType, int kSum>
void multiply_add() {
  constexpr int kA = 4 + kSum / 2, kB = 6 + kSum % 2;
  if constexpr (kDType == DType::BFloat16) {
    asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(kB), "i"(kA), "i"(kSum));
  } else if constexpr (kDType == DType::Int8) {
    asm volatile("tdpbssd %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(kB), "i"(kA), "i"(kSum));
  } else {
    asm volatile("tdpbuud %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(kB), "i"(kA), "i"(kSum));
  }
}

constexpr int64_t offset_of(int sum, int64_t step) {
  return sum / 2 * kSide * step + sum % 2 * kRowBytes;
}

template <int kSum>
void start_sum(const Tile& tile) {
  if (tile.partial == nullptr) return zero_tile<kSum>();
  stream_tile<kSum>(tile.partial + offset_of(kSum, 2 * kRowBytes), 2 * kRowBytes);
}

template <int kSum>
void store_sum(const Tile& tile) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(tile.result + offset_of(kSum, tile.result_step)), "r"(tile.result_step),
                 "i"(kSum)
               : "memory");
}

template <DType kDType, bool kTall, bool kWide>
void multiply_tile(const Tile& tile) {
  start_sum<0>(tile);
  if (kWide) start_sum<1>(tile);
  if (kTall) start_sum<2>(tile);
  if (kTall && kWide) start_sum<3>(tile);
  const int64_t b_step = tile.b_step;
  int64_t a_step = tile.a_step;
  const std::byte *a = tile.a, *b = tile.b, *ahead = tile.ahead;
  const int64_t ahead_step = tile.ahead_step, ahead_advance = tile.ahead_advance;
  const int64_t ahead_rows = kFetchedRows + tile.extra_rows;
  // The next tile's partial sums follow these.
  const int64_t sum_bytes = tile.partial == nullptr ? 0 : 4 * kSide * kRowBytes;
  const std::byte *next_sums = tile.partial + sum_bytes, *end_of_sums = next_sums + sum_bytes;
  for (int64_t runs = tile.depth / kSide; runs > 0; --runs, a += kRowBytes, b += kSide * b_step) {
    if (runs == 1 && tile.a_end != nullptr) {
      a = tile.a_end;
      a_step = tile.a_end_step;
    }
    const std::byte* coming = b + kStepsAhead * kSide * b_step;
    load_tile<4>(a, a_step);
    load_tile<6>(b, b_step);
    multiply_add<kDType, 0>();
    fetch_rows<kSide / 2, kWide>(coming, b_step);
    if (kWide) load_tile<7>(b + kRowBytes, b_step);
    fetch_rows<kSide, false>(a + kStepsAhead * kRowBytes, a_step);
    if (kWide) multiply_add<kDType, 1>();
    if (kTall) load_tile<5>(a + kSide * a_step, a_step);
    if (kTall) multiply_add<kDType, 2>();
    fetch_rows<kSide / 2, kWide>(coming + kSide / 2 * b_step, b_step);
    if (kTall && kWide) multiply_add<kDType, 3>();
    if (kTall) fetch_rows<kSide, false>(a + kSide * a_step + kStepsAhead * kRowBytes, a_step);
    for (int line = 0; line < 4 && next_sums != end_of_sums; ++line, next_sums += kRowBytes)
      __builtin_prefetch(next_sums, 0, 2);
    for (int64_t row = 0; row < ahead_rows; ++row)
      __builtin_prefetch(ahead + row * ahead_step, 0, 2);
    ahead += ahead_advance;
  }
  store_sum<0>(tile);
  if (kWide) store_sum<1>(tile);
  if (kTall) store_sum<2>(tile);
  if (kTall && kWide) store_sum<3>(tile);
}

template <DType kDType>
constexpr int64_t kGroup = 4 / itemsize(kDType);

template <DType kDType>
void spin(int64_t rounds) {
  for (int64_t round = 0; round < rounds; ++round) {
    multiply_add<kDType, 0>();
    multiply_add<kDType, 1>();
    multiply_add<kDType, 2>();
    multiply_add<kDType, 3>();
  }
}

template <DType kDType>
constexpr TileKernel kTiles[] = {
    multiply_tile<kDType, false, false>, multiply_tile<kDType, false, true>,
    multiply_tile<kDType, true, false>, multiply_tile<kDType, true, true>};

template <DType kDType>
constexpr MicroKernel kKernel = {.instruction = "AMX tiles",
                                 .a_dtype = kDType,
                                 .b_dtype = kDType,
                                 .group = kGroup<kDType>,
                                 .rows = 2 * kSide,
                                 .vectors = 2,
                                 .lanes = kSide,
                                 .granule = kSide,
                                 .fetched_rows = kFetchedRows,
                                 .most_extra_rows = kSide - kFetchedRows,
                                 .speed = 160 * kGroup<kDType>,
                                 .tiles = kTiles<kDType>,
                                 .spin = spin<kDType>,
                                 .enter = configure_tiles,
                                 .leave = release_tiles};

}  // namespace
#endif

const MicroKernel* amx_micro_kernel([[maybe_unused]] DType dtype) {
#if defined(__x86_64__)
  if (hardware().isa != Isa::Amx) return nullptr;
  if (dtype == DType::BFloat16) return &kKernel<DType::BFloat16>;
  if (dtype == DType::Int8) return &kKernel<DType::Int8>;
  if (dtype == DType::UInt8) return &kKernel<DType::UInt8>;
#endif
  return nullptr;
}

}  // namespace tenfuse::cpu
