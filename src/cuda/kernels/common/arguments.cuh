#pragma once

// The arguments of every kernel but the GEMMs. The host includes this file too. Strides are in
// bytes.

namespace tenfuse::cuda::arguments {

using Size = long long;

// Threads in a block, where a kernel does not choose.
constexpr int kThreads = 256;
constexpr int kMaxAxes = 12;
// The largest cluster that every GPU with clusters takes.
constexpr int kMaxCluster = 8;

// Divides a number below 2^63 by `value`, with a multiplication and a shift.
struct Divisor {
  Size value;
  unsigned long long multiplier;
  int shift;
};

// A thread of `map` takes an item: a few elements that lie `step` apart. A Position's data is null
// and its elements are one byte long, so that its addresses are its values.
struct MapOperand {
  char* data;
  Size step;
  // From item to item, the fastest axis first.
  Size strides[kMaxAxes];
};

struct MapSpace {
  Size items;
  int axes;
  // In items, the fastest axis first.
  Divisor sizes[kMaxAxes];
  // The coordinate that runs within an item, as a Position. Elements from `limit` on do not exist.
  MapOperand within;
  Size limit;
};

// How threads share the lines of [outer, extent, inner], where a line runs along the middle axis.
// Each line is cut into splits, and one team of threads, all of one block, works on a split.
struct Teams {
  Size lines;
  Divisor inner;
  Size extent;
  Size split_extent;
  unsigned splits;
  // A team has 2^size_log2 members, whose thread indices lie 2^spacing_log2 apart. The threads in
  // between work on the neighbouring lines, which coalesces a team that runs across memory.
  int size_log2;
  int spacing_log2;
};

// A view of [outer, extent, inner].
struct Lines {
  char* data;
  Size outer_stride;
  Size stride;
  Size inner_stride;
};

// How the splits of a line learn of one another.
enum class Exchange {
  None,     // There is one split.
  Cluster,  // Through shared memory; the splits are the blocks of a cluster.
  Measure,  // This launch only writes each split's summary.
  Apply,    // This launch reads the line's summary.
};

struct RowArguments {
  Teams teams;
  Lines inputs[2];
  Lines result;
  Lines summaries;
  Exchange exchange;
  // The rest is for the norms. The data of an absent view is null.
  Lines weight;
  Lines bias;
  Lines statistics;
  double eps;
};

struct ScanArguments {
  // Its extents count runs of 16 bytes' worth of elements.
  Teams teams;
  Size extent;
  Lines input;
  // With null data, the launch writes each split's total to `totals`. Else `totals`, which is read
  // only if there are several splits, holds the scan of those.
  Lines output;
  Lines totals;
  // Whether a whole run is one aligned pack.
  bool packs_input;
  bool packs_output;
};

// The elements that a block sorts in shared memory.
constexpr int kSortTile = 1024;

// Each line in sorted runs of 2^width_log2 elements, of which the first `kept` count.
struct SortedRuns {
  Lines keys;
  Lines positions;
  int width_log2;
  Size kept;
};

struct SortArguments {
  Size lines;
  Divisor inner;
  Size extent;
  // The threads of a merge, or the places in the tiles, that each line has.
  Divisor places;
  // A merge takes `kept` of them for each run.
  Divisor kept;
  Lines input;
  bool descending;
  SortedRuns from;
  // The last launch has null keys.
  SortedRuns to;
};

// The keys that a block of the radix sort takes.
constexpr int kRadixTileBytes = 16384;

struct RadixArguments {
  Divisor inner;
  int extent;
  int tiles;
  // The lowest bit of this pass's digit. In the first, `keys` are the elements, in their own order.
  int shift;
  bool descending;
  Lines keys;
  Lines positions;
  // Positions are int32, but for the last pass's, which has null keys.
  SortedRuns to;
  // [lines, digits, tiles] and [lines, digits].
  int* counts;
  int* totals;
};

// Where a kernel reports an index out of range, in host memory. `op` is null until one does.
struct IndexFault {
  const char* op;
  Size index;
  Size extent;
};

struct Indices {
  Lines view;
  bool is_int64;
  // They must lie in [0, extent).
  Size extent;
  const char* op;
  IndexFault* fault;
};

struct IndexSelectArguments {
  Size elements;
  Divisor count;
  Divisor inner;
  Lines input;
  Indices indices;
  char* output;
};

// The most columns that one block of `index_add_by_owner` adds.
constexpr int kOwnerColumns = 64;

struct IndexAddArguments {
  Size outer;
  Size count;
  Size inner;
  Lines target;
  Indices indices;
  Lines source;
  // For `index_add_by_owner`: the columns that share their indices and go to one block, and the
  // blocks that share out the target's rows, a power of two.
  int columns;
  int groups;
};

struct AtomicAddArguments {
  Size elements;
  Size elements_per_block;
  Divisor count;
  Divisor inner;
  // Its strides are not negative.
  Lines target;
  Indices indices;
  Lines source;
};

struct OperandCopyArguments {
  const char* source;
  char* target;
  // The elements of a line, and the step between them in the source.
  Size length;
  Size step;
  Divisor pieces_in_line;
  Size lines;
  // From line to line: in the target, and along each of the source's axes, the fastest first.
  Size pitch;
  int axes;
  Divisor sizes[kMaxAxes];
  Size strides[kMaxAxes];
};

struct OperandCopies {
  Size blocks_of_first;
  OperandCopyArguments each[2];
};

}  // namespace tenfuse::cuda::arguments
