// Values become unsigned keys in the wanted order, so one sort serves every dtype and direction.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/grid.hpp"
#include "cpu/lines.hpp"
#include "cpu/operations.hpp"
#include "cpu/scratch.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

constexpr int64_t kSortTaskElements = 4096;
/// For each element of a full sort.
constexpr double kSortCycles = 30;
/// Below this many entries per byte of the key, clearing the radix sort's counts costs too much.
constexpr int64_t kRadixEntriesPerByte = 16;
/// A selection passes over this many values at once if none of them can enter.
constexpr int64_t kBlock = 32;
/// If more than one entry in so many is wanted, a full sort is faster than a selection.
constexpr int64_t kLeastLengthPerSelected = 16;
constexpr int64_t kMostLinesTogether = 256;
constexpr int64_t kTileElements = 8192;

template <class T>
using Key = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class T>
Key<T> key_of(T value, bool descending) {
  constexpr Key<T> kSign = Key<T>{1} << (8 * sizeof(T) - 1);
  // Adding 0 makes the two zeros one.
  const auto bits = std::bit_cast<Key<T>>(value + T{0});
  Key<T> key = bits ^ kSign;
  if constexpr (std::is_floating_point_v<T>) {
    key = bits ^ (kSign | -(bits / kSign));
    if (std::isnan(value)) key = std::numeric_limits<Key<T>>::max();
  }
  return descending ? ~key : key;
}

template <class K, class Index>
struct Entry {
  K key;
  Index index;

  bool operator<(const Entry& other) const {
    return key != other.key ? key < other.key : index < other.index;
  }
};

/// Sorts by each byte in which the keys differ, the lowest first. Returns `entries` or `spare`.
template <class E>
E* radix_sort(E* entries, E* spare, int64_t count) {
  constexpr int kBytes = sizeof(E::key);
  const auto digit = [](const E& entry, int byte) { return entry.key >> 8 * byte & 255; };
  decltype(E::key) differing = 0;
  for (const E& entry : std::span(entries, count)) differing |= entry.key ^ entries->key;
  for (int byte = 0; byte < kBytes; ++byte) {
    if ((differing >> 8 * byte & 255) == 0) continue;
    std::array<decltype(E::index), 256> places{};
    for (const E& entry : std::span(entries, count)) ++places[digit(entry, byte)];
    decltype(E::index) first = 0;
    for (auto& place : places) first += std::exchange(place, first);
    for (const E& entry : std::span(entries, count)) spare[places[digit(entry, byte)]++] = entry;
    std::swap(entries, spare);
  }
  return entries;
}

/// The first `wanted` entries of a line that comes in pieces. It collects those that come before
/// the last of the best so far, and thins them out whenever there are twice too many.
template <class T, class Index>
class Selection {
 public:
  using E = Entry<Key<T>, Index>;

  static int64_t room(int64_t wanted) { return 2 * wanted + kBlock; }

  /// `line` has one row. Its first `wanted` values are taken now, and the rest must be offered.
  Selection(const Matrix& line, int64_t wanted, bool descending, E* kept)
      : line_(line), wanted_(wanted), descending_(descending), kept_(kept), count_(wanted) {
    for (int64_t index = 0; index < wanted; ++index)
      kept[index] = {key_of(value_at(index), descending), static_cast<Index>(index)};
    thin_out();
  }

  /// `values` are the next `count` of the line, of which the first has the index `start`.
  void offer(const T* values, int64_t start, int64_t count) {
    for (int64_t first = 0; first < count; first += kBlock) {
      const int64_t last = std::min(first + kBlock, count);
      if (last - first == kBlock && !may_pass(values + first)) continue;
      const Key<T> bar = kept_[wanted_ - 1].key;
      E* next = kept_ + count_;
      for (int64_t i = first; i < last; ++i) {
        *next = {key_of(values[i], descending_), static_cast<Index>(start + i)};
        next += next->key < bar;
      }
      count_ = next - kept_;
      if (count_ >= 2 * wanted_) thin_out();
    }
  }

  const E* sorted() {
    thin_out();
    std::sort(kept_, kept_ + wanted_);
    return kept_;
  }

 private:
  T value_at(int64_t index) const { return *line_.at(0, index).template row<T>(0); }

  /// Whether a value of the block may come before the bar. A NaN on either side may.
  bool may_pass(const T* block) const {
    int behind = 0;
    if (descending_) {
      for (int64_t i = 0; i < kBlock; ++i) behind += block[i] <= bar_;
    } else {
      for (int64_t i = 0; i < kBlock; ++i) behind += block[i] >= bar_;
    }
    return behind < kBlock;
  }

  void thin_out() {
    std::nth_element(kept_, kept_ + wanted_ - 1, kept_ + count_);
    count_ = wanted_;
    bar_ = value_at(kept_[wanted_ - 1].index);
  }

  Matrix line_;
  int64_t wanted_;
  bool descending_;
  E* kept_;
  int64_t count_;
  /// The value of the last of the best so far.
  T bar_{};
};

template <class E>
void write_indices(const E* sorted, int64_t count, Matrix line) {
  for (int64_t i = 0; i < count; ++i) *line.at(0, i).row<int64_t>(0) = sorted[i].index;
}

/// Shares out cells of `lines` whole lines. `work(input, indices, count, scratch)` gets one of
/// them.
template <class Work>
void for_each_cell(const ArgsortDesc& desc, int64_t lines, double cycles_each,
                   int64_t scratch_bytes, const Work& work) {
  const Shape& shape = desc.input.shape;
  const Planes planes = planes_of_lines(shape);
  const Grid grid(planes.count(shape), planes.extent(shape), {lines, shape[1]});
  const int workers = workers_for(static_cast<double>(shape.numel()) * cycles_each, grid.size());
  const Scratch scratch(workers, scratch_bytes);
  parallel_for(grid.size(), workers, [&](int64_t task, int worker) {
    const auto [plane, region] = grid[task];
    work(planes.matrix(desc.input, plane).at(region), planes.matrix(desc.indices, plane).at(region),
         region.extent.rows, scratch[worker]);
  });
}

template <class T, class Index>
void select_in_dense_lines(const ArgsortDesc& desc) {
  using Best = Selection<T, Index>;
  using E = typename Best::E;
  const int64_t length = desc.input.shape[1];
  const int64_t wanted = desc.indices.shape[1];
  const auto work = [&](Matrix input, Matrix indices, int64_t count, std::byte* scratch) {
    for (int64_t line = 0; line < count; ++line) {
      Best best(input.at(line, 0), wanted, desc.descending, reinterpret_cast<E*>(scratch));
      best.offer(input.row<T>(line) + wanted, wanted, length - wanted);
      write_indices(best.sorted(), wanted, indices.at(line, 0));
    }
  };
  for_each_cell(desc, ceil_div(kSortTaskElements, length), 1,
                Best::room(wanted) * int64_t{sizeof(E)}, work);
}

/// Neighbouring lines go through a tile together, so that a cache line or a page is fetched once,
/// and not once for each line that crosses it.
template <class T, class Index>
void select_in_strided_lines(const ArgsortDesc& desc) {
  using Best = Selection<T, Index>;
  using E = typename Best::E;
  constexpr int64_t kPerCacheLine = kCacheLine / sizeof(T);
  const Shape& shape = desc.input.shape;
  const int64_t length = shape[1];
  const int64_t wanted = desc.indices.shape[1];
  const int64_t lines = planes_of_lines(shape).extent(shape).rows;
  const int threads = workers_for(static_cast<double>(shape.numel()), INT32_MAX);
  const int64_t together =
      std::min({lines, round_up(ceil_div(lines, threads), kPerCacheLine), kMostLinesTogether});
  const int64_t piece = round_up(ceil_div(kTileElements, together), kBlock);
  // With a cache line to spare, the tile's rows do not compete for a few sets of the cache.
  const int64_t pitch = piece + kPerCacheLine;
  const int64_t tile_bytes = together * pitch * int64_t{sizeof(T)};
  const int64_t room = Best::room(wanted);

  const auto work = [&](Matrix input, Matrix indices, int64_t count, std::byte* scratch) {
    const Matrix tile = Matrix::dense(scratch, input.dtype, pitch);
    E* kept = reinterpret_cast<E*>(scratch + tile_bytes);
    std::vector<Best> best;
    best.reserve(count);
    for (int64_t line = 0; line < count; ++line)
      best.emplace_back(input.at(line, 0), wanted, desc.descending, kept + line * room);
    for (int64_t start = wanted; start < length; start += piece) {
      const int64_t columns = std::min(piece, length - start);
      copy_block(input.at(0, start), tile, {count, columns});
      for (int64_t line = 0; line < count; ++line)
        best[line].offer(tile.row<T>(line), start, columns);
    }
    for (int64_t line = 0; line < count; ++line)
      write_indices(best[line].sorted(), wanted, indices.at(line, 0));
  };
  for_each_cell(desc, together, 1, tile_bytes + together * room * int64_t{sizeof(E)}, work);
}

/// `entries` has room for twice `length`.
template <class T, class E>
const E* sort_line(Matrix line, int64_t length, bool descending, E* entries) {
  for (int64_t i = 0; i < length; ++i) {
    entries[i] = {key_of(*line.at(0, i).row<T>(0), descending), static_cast<decltype(E::index)>(i)};
  }
  if (length >= kRadixEntriesPerByte * int64_t{sizeof(T)})
    return radix_sort(entries, entries + length, length);
  std::sort(entries, entries + length);
  return entries;
}

template <class T, class Index>
void sort_lines(const ArgsortDesc& desc) {
  using E = Entry<Key<T>, Index>;
  const int64_t length = desc.input.shape[1];
  const int64_t wanted = desc.indices.shape[1];
  if (wanted <= length / kLeastLengthPerSelected) {
    return desc.input.strides[1] == 1 ? select_in_dense_lines<T, Index>(desc)
                                      : select_in_strided_lines<T, Index>(desc);
  }
  const auto work = [&](Matrix input, Matrix indices, int64_t count, std::byte* scratch) {
    E* entries = reinterpret_cast<E*>(scratch);
    for (int64_t line = 0; line < count; ++line) {
      write_indices(sort_line<T>(input.at(line, 0), length, desc.descending, entries), wanted,
                    indices.at(line, 0));
    }
  };
  for_each_cell(desc, ceil_div(kSortTaskElements, length), kSortCycles,
                2 * length * int64_t{sizeof(E)}, work);
}

template <class T>
void argsort_as(const ArgsortDesc& desc) {
  // Beside a key of four bytes, a narrow index halves the memory that each pass moves.
  if constexpr (sizeof(T) == 4) {
    if (std::in_range<uint32_t>(desc.input.shape[1])) return sort_lines<T, uint32_t>(desc);
  }
  sort_lines<T, int64_t>(desc);
}

}  // namespace

void argsort(const ArgsortDesc& desc) {
  if (desc.input.dtype == DType::Float32) return argsort_as<float>(desc);
  if (desc.input.dtype == DType::Float64) return argsort_as<double>(desc);
  if (desc.input.dtype == DType::Int32) return argsort_as<int32_t>(desc);
  argsort_as<int64_t>(desc);
}

}  // namespace tenfuse::cpu
