#include "cpu/gemm/select.hpp"

#include <algorithm>
#include <limits>
#include <optional>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace tenfuse::cpu {
namespace {

/// These two bound a thread's scratch memory: partial sums, and packed rows of A.
constexpr int64_t kMostBlockRows = 1056;
constexpr int64_t kMostCellColumns = 1024;

// Where each route applies.
constexpr int64_t kLeastLanesBatch = 16;
constexpr double kMostLanesCycles = 400;
constexpr int64_t kMostGemvColumns = 4;
/// Of the packed B, for each element of k.
constexpr int64_t kMostWideGemvBytes = 64;
constexpr int64_t kLeastGemvDepth = 32;
constexpr int64_t kMostSingleRows = 3;
constexpr int64_t kMostStreamedRows = 18;
constexpr int64_t kLeastStreamedColumns = 256;
/// From this many columns of B on, it pays to copy an A that is slow to read where it lies.
constexpr int64_t kLeastColumnsToCopy = 256;

// The depth of a step along k, in words.
/// Each row of a streamed B is a stream for the hardware's prefetcher, which follows only so many.
constexpr int64_t kStreamsUnderOneRow = 8;
constexpr int64_t kStreamsUnderATile = 16;
/// Enough of B must go by a panel of A to pay for fetching it.
constexpr int64_t kLeastPanelsOfB = 3;
constexpr int64_t kLeastBlockColumns = 96;
constexpr int64_t kMostNarrowDepth = 4096;
/// Tile registers sum this much in one go, since partial sums would cost more than a long A does.
constexpr int64_t kMostUnbrokenDepth = 1024;
/// A GEMV reads a row from end to end, if it is not longer, as one stream.
constexpr int64_t kMostGemvDepth = 8192;
/// A loaded B passes through a buffer that is as deep, and wide.
constexpr int64_t kMostLoadedGemvDepth = 2048;

// An output within these is small, and its k is split. Tile registers outrun the adding up of
// splits sooner than vectors do.
constexpr int64_t kMostSmallSide = 1024;
constexpr int64_t kMostSmallElementsForTiles = 1 << 16;
constexpr int64_t kMostSmallElements = 1 << 18;
constexpr int64_t kLeastSplitDepth = 1024;
constexpr int64_t kMostSplits = 16;
constexpr int64_t kMostSplitSums = 1 << 20;

/// With fewer tasks than this for each thread, one left over shows, so all get as many.
constexpr int kLeastUnevenTasks = 8;
constexpr int kMostCutsTried = 64;
/// Among many cores some are slow, as when they share a physical one, and the others wait for about
/// this much of a task. So up to this many tasks for each thread are worth a look.
constexpr double kStragglerShare = 0.6;
constexpr int kMostTasksEach = 4;
/// Cells that share their packed B are cheap, so a thread's part is cut into this many, if they
/// last this long.
constexpr int64_t kMostSlices = 8;
constexpr double kLeastSliceCycles = 8192;
/// With few rows, a thread that takes over a slice would spend its time packing B again.
constexpr int64_t kLeastPanelsToSlice = 5;
/// A larger block of B gains vector kernels nothing, and leaves a sibling thread too little cache.
constexpr int64_t kMostVectorBlockBytes = 512 << 10;
/// Each row of cells keeps totals of its own, so with sums their number is bounded.
constexpr int64_t kMostSummedCells = 64;
/// Within that bound, an output with sums is cut into so many cells, if they can have this side.
constexpr int64_t kWantedSummedCells = 16;
constexpr int64_t kSummedCellSide = 256;

// A strip's sums stay in the first-level cache.
constexpr int64_t kLeastStripElements = 512;
constexpr int64_t kMostStripElements = 2048;
/// With more, an epilogue that reads a matrix is 1 to 2% slower on AVX2.
constexpr int64_t kMostStripTiles = 8;
/// A swapped GEMM's rows are the epilogue's columns, so it needs enough of them to fill vectors.
constexpr int64_t kLeastSwappedStripRows = 48;
constexpr int64_t kMostSwappedStripRows = 512;

// Cycles for each word that is brought from the outer caches.
constexpr double kReadCycles = 0.1;
constexpr double kCopyCycles = 0.35;
/// For each element of a swapped result, which has to be transposed, and is written in short runs.
constexpr double kSwappedResultCycles = 2.4;
constexpr double kCellSetupCycles = 300;
// On the route of lanes: for each multiplication, and for each element moved to or from a lane.
constexpr double kLaneMultiplyCycles = 0.4;
constexpr double kLaneMoveCycles = 1.5;

/// The size of the fewest equal pieces of at most about `limit`, as a multiple of `unit`.
int64_t even_pieces(int64_t total, int64_t limit, int64_t unit) {
  total = std::max<int64_t>(total, 1);
  return round_up(ceil_div(total, ceil_div(total, std::max(limit / unit, int64_t{1}) * unit)),
                  unit);
}

/// A is worth copying even if it is dense, when it is used often enough and is slow to read where
/// it lies: for tile registers, or if its rows evict one another.
bool can_read_a_in_place(const Problem& problem, const MicroKernel& kernel) {
  if (!problem.a_along_k || problem.a_is_loaded || problem.dtype != kernel.a_dtype) return false;
  return problem.n < kLeastColumnsToCopy || (kernel.granule == 1 && !problem.a_aliases);
}

/// The cycles for one cell of the output, over all of k.
double cell_cycles(const Method& method, Extent cell) {
  const Problem& problem = method.problem;
  const MicroKernel& kernel = *method.kernel;
  const CoreCosts& costs = method.costs;
  const auto rows = static_cast<double>(round_up(cell.rows, kernel.granule));
  const auto columns = static_cast<double>(round_up(cell.columns, kernel.lanes));
  const auto words =
      static_cast<double>(round_up(ceil_div(problem.k, kernel.group), kernel.granule));
  const double one_vector = kernel.group == 2 ? costs.one_vector_of_pairs : costs.one_vector;
  const double speed =
      kernel.speed * (cell.columns <= kernel.lanes && kernel.vectors > 1 ? one_vector : 1);
  const double a_cycles = can_read_a_in_place(problem, kernel) ? kReadCycles
                          : problem.a_along_k                  ? kCopyCycles
                                                               : costs.transpose;
  const double b_cycles =
      (problem.b_along_k ? costs.transpose : kCopyCycles) + (problem.b_is_loaded ? kCopyCycles : 0);
  const double each = problem.epilogue_cycles + (kernel.runs_along_k ? costs.dot : 0);
  const double each_row = kernel.runs_along_k ? costs.row_of_dots : 0;
  return words * (rows * columns * static_cast<double>(kernel.group) / speed + rows * a_cycles +
                  columns * b_cycles) +
         static_cast<double>(cell.rows * cell.columns) * each + rows * each_row + kCellSetupCycles;
}

double gemm_cycles(const Method& method) {
  return cell_cycles(method, {method.problem.m, method.problem.n});
}

double lanes_cycles(const Problem& problem) {
  const auto m = static_cast<double>(problem.m), n = static_cast<double>(problem.n);
  const auto k = static_cast<double>(problem.k);
  return kLaneMultiplyCycles * m * n * k + kLaneMoveCycles * (m * k + k * n + m * n);
}

Method oriented(Route route, Problem problem, bool swapped, const MicroKernel* kernel,
                const Machine& machine) {
  if (swapped) problem.epilogue_cycles += kSwappedResultCycles;
  return {.route = route,
          .swapped = swapped,
          .problem = swapped ? problem.swapped() : problem,
          .kernel = kernel,
          .costs = machine.costs};
}

/// A loader writes the rows of A straight into their packed form.
bool can_swap(const Problem& problem) {
  return !problem.has_sums && (problem.b_along_k || !problem.b_is_loaded);
}

/// Puts on the left whichever operand is cheaper to leave unpacked.
Method cheapest_packed(const Problem& problem, const Machine& machine) {
  Method best;
  double least = std::numeric_limits<double>::infinity();
  for (const MicroKernel* kernel : {machine.vector, machine.tiles}) {
    for (const bool swapped : {false, true}) {
      if (kernel == nullptr || (swapped && !can_swap(problem))) continue;
      if (problem.is_batch_invariant && machine.tiles != nullptr && kernel != machine.tiles)
        continue;
      const Method method = oriented(Route::Packed, problem, swapped, kernel, machine);
      const double cycles = gemm_cycles(method);
      if (cycles < least) best = method;
      least = std::min(least, cycles);
    }
  }
  return best;
}

/// Where one side is a few vectors, and the other is dense along k.
std::optional<Method> few_vectors(const Problem& problem, const Machine& machine, bool only_packs) {
  const bool is_wide = problem.m < problem.n && can_swap(problem);
  const Problem tall = is_wide ? problem.swapped() : problem;
  if (!tall.a_along_k || tall.k < kLeastGemvDepth) return std::nullopt;
  const MicroKernel* wide = only_packs ? nullptr : machine.wide_gemv;
  // For one column it gains only if it widens nothing, where the narrow kernel does.
  if (wide != nullptr && (tall.n > 1 || wide->b_dtype != machine.gemv->b_dtype) &&
      tall.n * wide->word_bytes() <= kMostWideGemvBytes) {
    const Method dots = oriented(Route::Gemv, problem, is_wide, wide, machine);
    const Method packed = cheapest_packed(problem, machine);
    return cycles_of(dots) < cycles_of(packed) ? dots : packed;
  }
  const MicroKernel* gemv = problem.is_batch_invariant ? machine.ordered_gemv : machine.gemv;
  if (tall.n > kMostGemvColumns || gemv == nullptr) return std::nullopt;
  return oriented(Route::Gemv, problem, is_wide, gemv, machine);
}

Method choose_route(const Problem& problem, const Machine& machine) {
  const bool only_packs = problem.is_batch_invariant || problem.a_is_loaded || problem.b_is_loaded;
  if (problem.last_batch >= kLeastLanesBatch && problem.k > 0 && !only_packs &&
      lanes_cycles(problem) < kMostLanesCycles) {
    return oriented(Route::Lanes, problem, false, machine.vector, machine);
  }
  if (const std::optional<Method> method = few_vectors(problem, machine, only_packs))
    return *method;
  if (only_packs) return cheapest_packed(problem, machine);
  const bool is_tall = problem.m > problem.n && !problem.has_sums;
  const Problem wide = is_tall ? problem.swapped() : problem;
  if (wide.m <= kMostSingleRows && !wide.b_along_k && wide.n >= machine.row->columns()) {
    return oriented(Route::Streamed, problem, is_tall, machine.row, machine);
  }
  if (wide.m <= kMostStreamedRows && !wide.b_along_k && wide.n >= kLeastStreamedColumns &&
      wide.k * wide.n * itemsize(wide.dtype) > machine.caches.level2) {
    return oriented(Route::Streamed, problem, is_tall, machine.vector, machine);
  }
  return cheapest_packed(problem, machine);
}

/// The room for a packed block of B.
int64_t block_bytes(const MicroKernel& kernel, const platform::CacheSizes& caches) {
  const int64_t half = caches.level2 / 2;
  return kernel.granule == 1 ? std::min(half, kMostVectorBlockBytes) : half;
}

/// The most words of k to sum in registers.
int64_t depth_limit(const Method& method, const platform::CacheSizes& caches) {
  const MicroKernel& kernel = *method.kernel;
  const int64_t word = kernel.word_bytes();
  const int64_t block_words = block_bytes(kernel, caches) / word;
  const int64_t narrow =
      block_words / round_up(std::max<int64_t>(method.problem.n, 1), kernel.columns());
  if (method.route == Route::Gemv)
    return std::min(narrow, method.problem.b_is_loaded ? kMostLoadedGemvDepth : kMostGemvDepth);
  if (method.route == Route::Streamed)
    return kernel.rows == 1 ? kStreamsUnderOneRow : kStreamsUnderATile;
  // A's panel stays in the first-level cache while B's go by. If B is narrow there are few of
  // those, and longer runs along A matter more.
  const int64_t panel_words = caches.level1 * (kernel.granule == 1 ? 3 : 4) / 6 / word;
  const int64_t least_columns = std::max(kLeastPanelsOfB * kernel.columns(), kLeastBlockColumns);
  const int64_t usual = std::min(panel_words / kernel.rows, block_words / least_columns);
  const bool is_unbroken = kernel.granule > 1 && !method.problem.b_is_loaded &&
                           method.problem.k <= kMostUnbrokenDepth * kernel.group;
  if (is_unbroken) return kMostUnbrokenDepth;
  return method.a_in_place ? std::max(usual, std::min(narrow, kMostNarrowDepth)) : usual;
}

/// A small output cannot occupy many threads, unless each packs much of B again. So a long k is
/// shared out too.
int64_t choose_splits(const Problem& problem, const MicroKernel& kernel) {
  const int64_t elements = std::max<int64_t>(problem.batch * problem.m * problem.n, 1);
  const bool is_small =
      std::max(problem.m, problem.n) <= kMostSmallSide &&
      elements <= (kernel.granule > 1 ? kMostSmallElementsForTiles : kMostSmallElements);
  if (problem.is_batch_invariant || !is_small) return 1;
  return std::clamp<int64_t>(problem.k / kLeastSplitDepth, 1,
                             std::min(kMostSplits, kMostSplitSums / elements));
}

int64_t choose_depth(const Method& method, const platform::CacheSizes& caches, int64_t split) {
  const Problem& problem = method.problem;
  const int64_t group = method.kernel->group, limit = depth_limit(method, caches) * group;
  if (problem.is_batch_invariant)
    return method.route == Route::Gemv ? even_pieces(split, limit, kOrderedDepth) : kOrderedDepth;
  const int64_t unit = (method.route == Route::Streamed ? 4 : kWordsPerFetch) * group;
  return even_pieces(split, limit, std::max(unit, problem.depth_granule));
}

/// Cuts the output in `rows` pieces one way, and the other way in as few as keep threads level.
Extent cell_for(const Method& method, int64_t rows, int threads) {
  const Problem& problem = method.problem;
  const MicroKernel& kernel = *method.kernel;
  // A packed A serves several blocks of B. One that is read in place has nothing to share, and one
  // that is only copied, and too long for the cache to keep, has little.
  const bool is_long_copy = kernel.granule > 1 && problem.a_along_k && !problem.a_is_loaded &&
                            method.depth >= method.split_depth;
  int64_t widest = method.a_in_place || is_long_copy ? method.block_columns : kMostCellColumns;
  if (method.route == Route::Streamed) widest = 4 * kMostCellColumns;
  const int64_t height = round_up(ceil_div(problem.m, rows), kernel.rows);
  const int64_t others = problem.batch * method.splits * ceil_div(problem.m, height);
  const int64_t tasks = others * ceil_div(problem.n, widest);
  const int64_t columns =
      round_up(tasks, tasks < kLeastUnevenTasks * threads ? threads : 1) / others;
  return {height, round_up(ceil_div(problem.n, columns), kernel.columns())};
}

/// With `most_each` above 1, it weighs what smaller tasks cost against the wait for a slow core.
Extent fastest_cell(const Method& method, int threads, int most_each) {
  const Problem& problem = method.problem;
  const int64_t fewest = ceil_div(problem.m, kMostBlockRows);
  Extent best;
  double least = std::numeric_limits<double>::infinity();
  const double straggler = most_each > 1 ? kStragglerShare * (threads - 2) / threads : 0;
  for (int each = 1; each <= most_each; ++each) {
    const int64_t most = std::min(fewest + std::min(each * threads, kMostCutsTried),
                                  ceil_div(problem.m, method.kernel->rows) + 1);
    // Beyond one task each, a few cuts tell enough.
    for (int64_t rows = fewest; rows < most; rows = each == 1 ? rows + 1 : 2 * rows) {
      const Extent cell = cell_for(method, rows, each * threads);
      const int64_t across = ceil_div(problem.n, cell.columns);
      const int64_t tasks = problem.batch * method.splits * ceil_div(problem.m, cell.rows) * across;
      const Extent used = {std::min(cell.rows, problem.m), std::min(cell.columns, problem.n)};
      // A thread's tasks follow one another along the rows, whose last cells may be narrow.
      const Extent last = {used.rows, problem.n - (across - 1) * cell.columns};
      const int64_t turns = ceil_div(tasks, threads), narrow_turns = turns / across;
      double cycles =
          (static_cast<double>(turns - narrow_turns) + straggler) * cell_cycles(method, used);
      if (narrow_turns > 0) cycles += static_cast<double>(narrow_turns) * cell_cycles(method, last);
      if (cycles < least) best = cell;
      least = std::min(least, cycles);
    }
  }
  return best;
}

/// Whether the cache holds all the B of a cell, and it is worth holding.
bool can_keep_b(const Method& method, Extent cell) {
  const MicroKernel& kernel = *method.kernel;
  return method.route == Route::Packed && !method.problem.has_sums &&
         method.problem.m >= kLeastPanelsToSlice * kernel.rows &&
         cell.columns * (method.split_depth / method.depth) <= method.cached_columns * 9 / 16;
}

int64_t rows_of_slice(const Method& method, Extent cell) {
  const double cycles = cell_cycles(method, cell);
  const auto slices = static_cast<int64_t>(
      std::clamp(cycles / kLeastSliceCycles, 1.0, static_cast<double>(kMostSlices)));
  return round_up(ceil_div(cell.rows, slices), method.kernel->rows);
}

Extent choose_strip(const Method& method, Extent cell) {
  const MicroKernel& kernel = *method.kernel;
  const int64_t width = std::min(cell.columns, method.block_columns);
  if (method.swapped) {
    const int64_t used =
        std::min(width, round_up(std::max<int64_t>(method.problem.n, 1), kernel.lanes));
    const int64_t rows =
        std::clamp(kMostStripElements / used, kLeastSwappedStripRows, kMostSwappedStripRows);
    return {round_up(rows, kernel.rows), used};
  }
  const int64_t rows = round_up(std::max<int64_t>(kLeastStripElements / width, 1), kernel.rows);
  if (rows > kernel.rows) return {rows, width};
  // Tile registers give so many rows at once that long runs of the output matter more.
  const int64_t tiles = kMostStripTiles * kernel.columns();
  const int64_t widest = kernel.granule > 1 ? tiles : std::min(kMostStripElements / rows, tiles);
  return {rows, even_pieces(width, widest, kernel.columns())};
}

}  // namespace

Method choose_method(const Problem& problem, const Machine& machine) {
  Method method = choose_route(problem, machine);
  if (method.route == Route::Lanes) return method;
  const MicroKernel& kernel = *method.kernel;
  method.a_in_place = can_read_a_in_place(method.problem, kernel);

  const int64_t split = ceil_div(problem.k, choose_splits(problem, kernel));
  method.depth = choose_depth(method, machine.caches, split);
  method.split_depth = round_up(std::max<int64_t>(split, 1), method.depth);
  method.splits = std::max<int64_t>(ceil_div(problem.k, method.split_depth), 1);

  const int64_t fitting =
      block_bytes(kernel, machine.caches) / (method.depth * itemsize(kernel.b_dtype));
  const int64_t widest = method.route == Route::Streamed ? 2 * kMostCellColumns : kMostCellColumns;
  method.block_columns = even_pieces(method.problem.n, std::min(fitting, widest), kernel.columns());
  method.cached_columns = machine.caches.level2 / (method.depth * itemsize(kernel.b_dtype));
  return method;
}

Blocking choose_blocking(const Method& method, int threads) {
  const Problem& problem = method.problem;
  Extent cell = fastest_cell(method, threads, 1);
  const bool keeps_b = can_keep_b(method, cell);
  if (keeps_b && threads > 1) cell.rows = rows_of_slice(method, cell);
  if (!keeps_b && threads > 2) cell = fastest_cell(method, threads, kMostTasksEach);
  if (problem.has_sums) {
    // Low enough for a narrow output to keep many threads busy.
    const int64_t wanted = ceil_div(kWantedSummedCells, ceil_div(problem.n, kSummedCellSide));
    const int64_t rows = std::max(ceil_div(problem.m, kMostBlockRows),
                                  std::min(wanted, ceil_div(problem.m, kSummedCellSide)));
    cell = cell_for(method, std::min(rows, kMostSummedCells),
                    problem.has_fixed_columns ? kWantedSummedCells : threads);
    if (problem.is_batch_invariant) cell.columns = method.block_columns;
  }
  return {.cell = cell,
          .block_rows = even_pieces(cell.rows, kMostBlockRows, method.kernel->rows),
          .strip = choose_strip(method, cell),
          .keeps_b = keeps_b && cell.rows < problem.m,
          .fetches_b = method.route == Route::Packed && problem.b_along_k && !problem.b_is_loaded &&
                       4 * std::min(cell.columns, method.block_columns) <= method.cached_columns};
}

double cycles_of(const Method& method) {
  const double each =
      method.route == Route::Lanes ? lanes_cycles(method.problem) : gemm_cycles(method);
  return each * static_cast<double>(method.problem.batch);
}

std::string describe(const Method& method) {
  const char* left = method.swapped ? "b" : "a";
  const char* right = method.swapped ? "a" : "b";
  std::string text;
  switch (method.route) {
    case Route::Packed:
      text = concat(right, " is packed in blocks of ", method.depth, " x ", method.block_columns,
                    " for the second-level cache");
      break;
    case Route::Gemv:
      text = concat(right, " is a few vectors");
      break;
    case Route::Streamed:
      text = concat(left, " is thin, so ", right, " is streamed once from memory");
      break;
    case Route::Lanes:
      return "the matrices are tiny, so each lane of a vector computes one GEMM";
  }
  text += concat("; ", left, method.a_in_place ? " is read in place" : " is packed",
                 "\nthe kernel uses ", method.kernel->instruction);
  if (method.splits > 1)
    text += concat("\nthe output is small, so k is split ", method.splits, " ways");
  return text;
}

}  // namespace tenfuse::cpu
