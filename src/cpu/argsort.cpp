// Values become unsigned keys in the wanted order, so one sort serves every dtype and direction.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <type_traits>
#include <utility>

#include "cpu/operations.hpp"
#include "cpu/planes.hpp"
#include "cpu/scratch.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {
namespace {

constexpr Planes kPlanes = {.row_axis = 2, .column_axis = 1};
constexpr int64_t kTaskElements = 4096;
/// Below this many entries per byte of the key, clearing the radix sort's counts costs too much.
constexpr int64_t kRadixEntriesPerByte = 16;
/// A selection passes over this many values at once if none of them can enter.
constexpr int64_t kBlock = 32;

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

/// One line of the input, and how much of its order is wanted.
template <class T, class Index>
struct Line {
  using E = Entry<Key<T>, Index>;

  const T* values;
  int64_t stride;
  int64_t length;
  int64_t wanted;
  bool descending;

  bool selects() const { return wanted <= length / 16; }
  /// The entries that `order` needs room for.
  int64_t room() const { return 2 * (selects() ? wanted + kBlock : length); }

  E entry(int64_t index) const {
    return {key_of(values[index * stride], descending), static_cast<Index>(index)};
  }

  /// Whether a value of the block may come before `bar`. A NaN on either side may.
  bool may_pass(int64_t first, T bar) const {
    const T* block = values + first;
    int behind = 0;
    if (descending) {
      for (int64_t i = 0; i < kBlock; ++i) behind += block[i] <= bar;
    } else {
      for (int64_t i = 0; i < kBlock; ++i) behind += block[i] >= bar;
    }
    return behind < kBlock;
  }

  /// Puts the wanted entries first, in no order. It collects those that come before the last of the
  /// best so far, and thins them out whenever there are twice too many.
  void select(E* kept) const {
    const auto last_of_best = [&](int64_t count) {
      std::nth_element(kept, kept + wanted - 1, kept + count);
      return kept[wanted - 1];
    };
    int64_t count = 0;
    for (; count < wanted; ++count) kept[count] = entry(count);
    E bar = last_of_best(count);
    for (int64_t first = wanted; first < length; first += kBlock) {
      const int64_t last = std::min(first + kBlock, length);
      if (stride == 1 && last - first == kBlock && !may_pass(first, values[bar.index])) continue;
      for (int64_t index = first; index < last; ++index) {
        kept[count] = entry(index);
        count += kept[count].key < bar.key;
      }
      if (count >= 2 * wanted) bar = last_of_best(std::exchange(count, wanted));
    }
    last_of_best(count);
  }

  const E* order(E* entries) const {
    if (selects()) {
      select(entries);
      std::sort(entries, entries + wanted);
      return entries;
    }
    for (int64_t index = 0; index < length; ++index) entries[index] = entry(index);
    if (length >= kRadixEntriesPerByte * int64_t{sizeof(T)})
      return radix_sort(entries, entries + length, length);
    std::sort(entries, entries + length);
    return entries;
  }
};

template <class T, class Index>
void sort_lines(const ArgsortDesc& desc) {
  using E = typename Line<T, Index>::E;
  const Shape& shape = desc.input.shape;
  const Line<T, Index> each = {nullptr, desc.input.strides[1], shape[1], desc.indices.shape[1],
                               desc.descending};
  const int64_t lines = shape[0] * shape[2];
  const int64_t per_task = ceil_div(kTaskElements, each.length);
  const int64_t tasks = ceil_div(lines, per_task);
  const int workers =
      workers_for(static_cast<double>(shape.numel()) * (each.selects() ? 1 : 30), tasks);
  const Scratch scratch(workers, each.room() * int64_t{sizeof(E)});
  parallel_for(tasks, workers, [&](int64_t task, int worker) {
    for (int64_t i = task * per_task; i < std::min((task + 1) * per_task, lines); ++i) {
      Line<T, Index> line = each;
      line.values = kPlanes.matrix(desc.input, i / shape[2]).template row<T>(i % shape[2]);
      const E* sorted = line.order(reinterpret_cast<E*>(scratch[worker]));
      int64_t* indices = kPlanes.matrix(desc.indices, i / shape[2]).row<int64_t>(i % shape[2]);
      const int64_t stride = desc.indices.strides[1];
      for (int64_t j = 0; j < line.wanted; ++j) indices[j * stride] = sorted[j].index;
    }
  });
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
