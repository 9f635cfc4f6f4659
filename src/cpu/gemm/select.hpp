#pragma once

// How a GEMM is computed: pure functions of the problem and the hardware.

#include <string>
#include <utility>

#include "cpu/kernels/micro_kernel.hpp"
#include "cpu/matrix.hpp"
#include "platform/processor.hpp"

namespace tenfuse::cpu {

struct Problem {
  DType dtype = DType::Float32;
  int64_t batch = 1;
  /// The size of the last batch axis.
  int64_t last_batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  /// Whether the operand is dense along k.
  bool a_along_k = true;
  bool b_along_k = false;
  /// Whether its lines along k are whole pages apart, so that they compete for one set of a cache.
  bool a_aliases = false;
  bool b_aliases = false;
  bool has_sums = false;
  /// The epilogue's, for each element.
  double epilogue_cycles = 0;
  /// Whether the sums need cells whose width does not depend on the thread count either.
  bool has_fixed_columns = false;
  /// Whether a Loader makes the operand, which so is never read in place, and its `granule`.
  bool a_is_loaded = false;
  bool b_is_loaded = false;
  int64_t depth_granule = 1;
  /// Whether a row's sums must not depend on m, the batch, or the layout of A.
  bool is_batch_invariant = false;

  /// The transposed GEMM, `bᵀ @ aᵀ`.
  Problem swapped() const {
    Problem other = *this;
    std::swap(other.m, other.n);
    std::swap(other.a_along_k, other.b_along_k);
    std::swap(other.a_aliases, other.b_aliases);
    std::swap(other.a_is_loaded, other.b_is_loaded);
    return other;
  }
};

/// The part of the cost model that differs between cores. The defaults fit a Xeon and Zen 3.
struct CoreCosts {
  /// Cycles for each word that is brought from the outer caches and transposed.
  double transpose = 1;
  /// Cycles for starting a dot product and adding up its lanes, and for each row of those.
  double dot = 12;
  double row_of_dots = 0;
  /// What a tile of one vector has of its kernel's speed: too few sums are in flight. The second is
  /// for words of two elements.
  double one_vector = 0.65;
  double one_vector_of_pairs = 0.65;
};

/// For AMD's cores with AVX-512, which shuffle faster. Fitted on Zen 5.
inline constexpr CoreCosts kWideZenCosts = {
    .transpose = 0.62, .dot = 2, .row_of_dots = 25, .one_vector_of_pairs = 0.5};

/// The kernels that a machine has for one dtype.
struct Machine {
  const MicroKernel* vector = nullptr;
  const MicroKernel* row = nullptr;
  const MicroKernel* gemv = nullptr;
  /// Null without AMX.
  const MicroKernel* tiles = nullptr;
  platform::CacheSizes caches{};
  /// A GEMV that sums as `vector` does, or null.
  const MicroKernel* ordered_gemv = nullptr;
  /// A GEMV of several columns, or null.
  const MicroKernel* wide_gemv = nullptr;
  CoreCosts costs{};
};

enum class Route : uint8_t {
  /// A block of B is packed into the second-level cache, and A's rows pass over it.
  Packed,
  /// B has very few columns: dot products along the rows of A.
  Gemv,
  /// A has few rows, and B is large and dense along n: a few of its rows at a time pass under A.
  Streamed,
  /// Many tiny GEMMs, one in each lane of a vector.
  Lanes,
};

/// All that decides the order of additions. It does not depend on the thread count.
struct Method {
  Route route = Route::Packed;
  /// Whether the transposed GEMM is computed. What follows, and `Blocking`, then describe that.
  bool swapped = false;
  Problem problem{};
  const MicroKernel* kernel = nullptr;
  CoreCosts costs{};
  /// Elements of k that are summed in registers.
  int64_t depth = 0;
  /// Elements of k for a task: a multiple of `depth`. Several splits are reduced afterwards.
  int64_t split_depth = 0;
  int64_t splits = 1;
  /// Columns of B that are packed together.
  int64_t block_columns = 0;
  /// The columns of B that the second-level cache holds, for one block of k.
  int64_t cached_columns = 0;
  /// Whether the kernel reads A where it lies.
  bool a_in_place = false;
};

/// How the output is shared among threads.
struct Blocking {
  /// A task's cell of the output.
  Extent cell{};
  /// Rows of a cell that are worked on together.
  int64_t block_rows = 0;
  /// Finished sums go to the epilogue in pieces of this size: one tile high, or one block wide.
  Extent strip{};
  /// Whether a thread keeps all of a cell's B packed, for the cells below.
  bool keeps_b = false;
  /// Whether the cache has room to fetch the next block of B while this one is in use.
  bool fetches_b = false;
};

Method choose_method(const Problem& problem, const Machine& machine);
/// With `has_sums`, the cell's rows do not depend on `threads`.
Blocking choose_blocking(const Method& method, int threads);
/// An estimate for one core.
double cycles_of(const Method& method);
std::string describe(const Method& method);

}  // namespace tenfuse::cpu
