// A bitonic sort of lines padded to a power of two. Each of its steps pairs places that are known
// beforehand, so it can be cut up to fit bindings, as a merge cannot.

#include "webgpu/sort.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "webgpu/codegen.hpp"

namespace tenfuse::webgpu {
namespace {

// With int64 keys that is 12 of the 16 KiB of workgroup memory that WebGPU guarantees.
constexpr int64_t kTile = 1024;
constexpr int64_t kLongestLine = int64_t{1} << 32;

/// Writes keys made of `source`'s values, or indices made of its positions.
void convert(Runner& runner, const View& source, const View& target, bool makes_keys,
             bool descending = false) {
  runner.run(target.shape, {}, [&](const Box& box) {
    Launch launch{
        .files = {"sort_convert.wgsl", "per_place.wgsl"},
        .settings = {{"makes_keys", makes_keys},
                     {.name = "value", .text = type_suffix(source.dtype)}},
        .arguments = {{"descending", descending}},
        .operands = {{"given", slice(source, box)}, {"made", slice(target, box), Role::Write}},
        .grid = box.shape,
        .work = box.shape.numel()};
    launch.one_thread_per_place();
    return launch;
  });
}

/// The steps over all the padded lines, which lie end to end.
class Network {
 public:
  Network(Runner& runner, const SortedLines& lines, int64_t extent)
      : runner_(runner),
        keys_(lines.keys.view),
        positions_(lines.positions.view),
        extent_(extent),
        padded_(keys_.shape[1]),
        places_(keys_.shape.numel()),
        tile_(std::min<int64_t>(
            kTile, std::bit_floor<uint64_t>(longest_run(keys_, 1, runner.hardware())))) {}

  void run() {
    sort_tiles(true);
    for (int64_t sorted = tile_; sorted < padded_; sorted *= 2) {
      for (int64_t half = sorted; half >= tile_; half /= 2) exchange(half, half == sorted);
      sort_tiles(false);
    }
  }

 private:
  Launch describe(const char* file, const Box& box) const {
    return {.files = {"sort_order.wgsl", file},
            .settings = {{.name = "key", .text = type_suffix(keys_.dtype)}},
            .grid = box.shape,
            .work = box.shape.numel()};
  }

  /// The steps that stay within a tile: all those of a first sort, or the last ones of a merge.
  void sort_tiles(bool is_first) {
    runner_.run({places_}, {tile_}, [&](const Box& box) {
      const auto flat = [&](View view) {
        view.strides = {1};
        return slice(view, box);
      };
      Launch launch = describe("sort_tiles.wgsl", box);
      launch.settings.insert(launch.settings.end(),
                             {{"threads", kWorkgroupThreads}, {"tile", kTile}});
      launch.arguments = {{"is_first", is_first},
                          {"width", std::min(tile_, padded_)},
                          {"origin", box.origin[0]},
                          {"position_mask", padded_ - 1},
                          {"last_position", extent_ - 1}};
      launch.operands = {{"keys", flat(keys_), Role::Write},
                         {"positions", flat(positions_), Role::Write}};
      launch.workgroups = ceil_div(box.shape[0], kTile);
      return launch;
    });
  }

  /// In each group of `2 * half` places, sorts each of the lower half with its partner in the
  /// upper, which is counted from the end if `mirrored`.
  void exchange(int64_t half, bool mirrored) {
    runner_.run({places_ / (2 * half), half}, {}, [&](const Box& box) {
      const auto side = [&](View view, bool upper) {
        view.strides = {2 * half, upper && mirrored ? -1 : 1};
        if (upper) view.byte_offset += (mirrored ? 2 * half - 1 : half) * itemsize(view.dtype);
        return slice(view, box);
      };
      Launch launch = describe("sort_exchange.wgsl", box);
      launch.files[2] = "per_place.wgsl";
      launch.operands = {{"lower_keys", side(keys_, false), Role::Write},
                         {"upper_keys", side(keys_, true), Role::Write},
                         {"lower_positions", side(positions_, false), Role::Write},
                         {"upper_positions", side(positions_, true), Role::Write}};
      launch.one_thread_per_place();
      return launch;
    });
  }

  Runner& runner_;
  View keys_;
  View positions_;
  int64_t extent_;
  int64_t padded_;
  int64_t places_;
  int64_t tile_;
};

}  // namespace

SortedLines sort_lines(Runner& runner, const View& input, bool descending) {
  const int64_t extent = input.shape[1];
  if (extent > kLongestLine) {
    fail<InvalidArgument>("argsort", "got an axis of size ", extent, "; WebGPU sorts at most ",
                          kLongestLine);
  }
  const auto distinct = [&](int64_t axis) {
    return input.strides[axis] == 0 ? 1 : input.shape[axis];
  };
  const Shape padded{distinct(0), static_cast<int64_t>(std::bit_ceil<uint64_t>(extent)),
                     distinct(2)};
  SortedLines lines{runner.scratch_lines(rank_type(input.dtype), padded),
                    runner.scratch_lines(DType::Int32, padded)};
  convert(runner, input, slice(lines.keys.view, {{0, 0, 0}, {padded[0], extent, padded[2]}}), true,
          descending);
  Network(runner, lines, extent).run();
  for (View* view : {&lines.keys.view, &lines.positions.view}) {
    view->shape = input.shape;
    for (const int64_t axis : {0, 2}) {
      if (padded[axis] == 1) view->strides[axis] = 0;
    }
  }
  return lines;
}

void argsort(Runner& runner, const ArgsortDesc& desc) {
  const SortedLines lines = sort_lines(runner, desc.input, desc.descending);
  convert(runner, lines.positions.view, desc.indices, false);
}

}  // namespace tenfuse::webgpu
