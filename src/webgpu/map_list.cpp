#include "webgpu/map_list.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "expr/program_data.hpp"
#include "webgpu/codegen.hpp"
#include "webgpu/map.hpp"

namespace tenfuse::webgpu {
namespace {

// Beyond these a kernel takes longer to compile, and a launch is hardly cheaper for each map.
constexpr int64_t kMostListedMaps = 32;
constexpr int64_t kMostListBindings = 128;
// With the program's numbers, they fit a launch's arguments.
constexpr int64_t kMostTableWords = 768;
// An entry of the table starts with its first workgroup, its elements and those of a workgroup.
constexpr int64_t kLeadingWords = 3;
constexpr int64_t kElementsPerWorkgroup = 16 * kWorkgroupThreads;
constexpr int64_t kQuadAlignment = 16;

using Maps = std::span<const MapDesc* const>;

/// Outputs come first, so that an input can refer to one.
const View& operand_of(const MapDesc& map, size_t operand) {
  const size_t outputs = map.outputs.size();
  return operand < outputs ? map.outputs[operand] : map.inputs[operand - outputs];
}

bool is_same_memory(const View& a, const View& b) {
  return a.storage == b.storage && a.byte_offset == b.byte_offset && a.dtype == b.dtype;
}

/// How the maps of a list use bindings, which its first one decides. Single inputs and totals lie
/// in buffers that all share, and an input that is updated in place has its output's binding.
class ListLayout {
 public:
  ListLayout(const MapListDesc& desc, const Hardware& hardware)
      : first_(desc.maps[0]), hardware_(hardware), reduces_(has_reduction(first_.program)) {
    const size_t outputs = first_.outputs.size();
    for (size_t operand = 0; operand < outputs + first_.inputs.size(); ++operand) {
      const bool is_shared =
          operand < outputs ? reduces_ : (desc.single_inputs >> (operand - outputs) & 1) != 0;
      owners_.push_back(owner_in(first_, operand));
      if (owners_.back() == operand) slots_.push_back({operand, is_shared});
    }
  }

  int64_t capacity() const {
    const int64_t shared = std::ranges::count(slots_, true, &Slot::is_shared);
    const int64_t free = std::min(hardware_.storage_bindings, kMostListBindings) - shared;
    return std::min({kMostListedMaps, kMostTableWords / entry_words(),
                     free / std::max<int64_t>(std::ssize(slots_) - shared, 1)});
  }

  /// One that keeps the GPU busy for longer than a launch takes gains nothing from a list.
  bool takes(const MapDesc& map) const {
    if (map.shape.numel() > 64 * hardware_.busy_threads()) return false;
    if (reduces_ && map.shape[0] > 1 && map.shape[1] % 4 != 0) return false;
    for (size_t operand = 0; operand < owners_.size(); ++operand) {
      if (owner_in(map, operand) != owners_[operand]) return false;
    }
    return std::ranges::all_of(slots_, [&](const Slot& slot) {
      const View& view = operand_of(map, slot.operand);
      const bool is_total = reduces_ && slot.operand < map.outputs.size();
      const bool is_reachable = slot.is_shared
                                    ? view.storage == operand_of(first_, slot.operand).storage
                                    : view.byte_offset % kQuadAlignment == 0;
      return is_reachable &&
             (is_total ? view.dtype == DType::Float32 : itemsize(view.dtype) <= 4) &&
             window(slot, view).bytes <= hardware_.binding_bytes;
    });
  }

  void launch(Runner& runner, Maps maps) const {
    std::vector<Binding> bindings;
    std::vector<bool> writable;
    std::string key = concat("map_list ", first_.program.id(), ' ', maps.size());
    for (const size_t owner : owners_) key += static_cast<char>(owner);
    for (const Slot& slot : slots_) {
      const bool writes = shares_a_written_buffer(slot, maps);
      key += {static_cast<char>(slot.is_shared), static_cast<char>(writes)};
      for (const MapDesc* map : slot.is_shared ? maps.first(1) : maps) {
        const View& view = operand_of(*map, slot.operand);
        const auto [start, bytes] = window(slot, view);
        bindings.push_back({static_cast<Block*>(view.storage->handle()), start, bytes});
        writable.push_back(writes);
      }
    }

    std::vector<uint32_t> words;
    int64_t workgroups = 0, work = 0;
    for (const MapDesc* map : maps) {
      const int64_t elements = map->shape.numel();
      const int64_t run = reduces_ ? map->shape[1] : kElementsPerWorkgroup;
      for (const int64_t word : {workgroups, elements, run}) words.push_back(word);
      for (const Slot& slot : slots_) {
        const View& view = operand_of(*map, slot.operand);
        words.push_back((view.byte_offset - window(slot, view).start) / itemsize(view.dtype));
      }
      workgroups += ceil_div(elements, run);
      work += elements;
    }
    words.resize(round_up(std::ssize(words), 4));
    append_scalars(first_.program, first_.scalars, words);
    words.push_back(workgroups);
    const auto compile = [&] { return std::pair(source(std::ssize(maps), writable), writable); };
    runner.queue().dispatch(
        {*runner.pipeline(std::move(key), compile), bindings, words, workgroups, work});
  }

 private:
  /// An operand with a binding: one for each map, unless it is shared.
  struct Slot {
    size_t operand;
    bool is_shared;
  };

  int64_t entry_words() const { return kLeadingWords + std::ssize(slots_); }

  size_t owner_in(const MapDesc& map, size_t operand) const {
    for (size_t output = 0; output < map.outputs.size() && !reduces_; ++output) {
      if (is_same_memory(map.outputs[output], operand_of(map, operand))) return output;
    }
    return operand;
  }

  static Window window(const Slot& slot, const View& view) {
    return slot.is_shared ? Window{0, round_up(view.storage->bytes(), 4)} : window_of(view);
  }

  /// WebGPU forbids a read-only binding of a buffer that the same kernel writes.
  static bool shares_a_written_buffer(const Slot& slot, Maps maps) {
    return std::ranges::any_of(maps, [&](const MapDesc* map) {
      const Storage* storage = operand_of(*map, slot.operand).storage;
      return std::ranges::any_of(maps, [&](const MapDesc* other) {
        return std::ranges::count(other->outputs, storage, &View::storage) > 0;
      });
    });
  }

  std::string name_of(size_t operand) const {
    const size_t outputs = first_.outputs.size();
    return operand < outputs ? output_name(operand) : input_name(operand - outputs);
  }

  std::string source(int64_t maps, const std::vector<bool>& writable) const {
    Scope scope{.words = {{"maps", concat(maps)},
                          {"threads", concat(kWorkgroupThreads)},
                          {"entry_words", concat(entry_words())},
                          {"table_quads", concat(ceil_div(maps * entry_words(), 4))}}};
    std::vector<Scope>& bindings = scope.lists["bindings"];
    for (const Slot& slot : slots_) {
      const DType dtype = operand_of(first_, slot.operand).dtype;
      Scope tensor{.words = {{"name", name_of(slot.operand)},
                             {"dtype", std::string(name(dtype))},
                             {"type", type_suffix(dtype)},
                             {"bytes", concat(itemsize(dtype))},
                             {"shared", slot.is_shared ? "1" : "0"},
                             {"word", concat(kLeadingWords + (&slot - slots_.data()))}}};
      for (int64_t map = 0; map < (slot.is_shared ? 1 : maps); ++map) {
        Scope binding = tensor;
        binding.words.insert({{"map", concat(map)},
                              {"binding", concat(bindings.size() + 1)},
                              {"access", writable[bindings.size()] ? "read_write" : "read"}});
        bindings.push_back(std::move(binding));
      }
      scope.lists["tensors"].push_back(tensor);
      if (slot.operand >= first_.outputs.size()) continue;
      const ProgramOutput& output = first_.program.outputs()[slot.operand];
      tensor.words.insert(
          {{"combine", combining_function(output.op)}, {"identity", identity_text(output)}});
      scope.lists[reduces_ ? "sums" : "outputs"].push_back(std::move(tensor));
    }
    for (size_t operand = first_.outputs.size(); operand < owners_.size(); ++operand) {
      scope.lists["inputs"].push_back(
          {.words = {{"name", name_of(operand)}, {"owner", name_of(owners_[operand])}}});
    }
    for (size_t slot = 0; slot < first_.scalars.size(); ++slot)
      scope.lists["scalars"].push_back({.words = {{"name", scalar_name(slot)}}});
    return evaluate_source(first_.program) +
           expand_files({"map_list.wgsl"}, needs_more_ops(first_.program), scope);
  }

  const MapDesc& first_;
  const Hardware& hardware_;
  bool reduces_;
  /// For each operand, the one whose binding it uses.
  std::vector<size_t> owners_;
  std::vector<Slot> slots_;
};

}  // namespace

void map_list(Runner& runner, const MapListDesc& desc) {
  const ListLayout layout(desc, runner.hardware());
  const int64_t capacity = layout.capacity();
  std::vector<const MapDesc*> listed;
  for (const MapDesc& each : desc.maps) {
    if (capacity > 0 && layout.takes(each)) {
      listed.push_back(&each);
    } else {
      map(runner, each);
    }
  }
  // Even shares have at most two lengths, and so take at most two pipelines.
  for (Maps rest = listed; !rest.empty();) {
    const int64_t count = ceil_div(std::ssize(rest), ceil_div(std::ssize(rest), capacity));
    layout.launch(runner, rest.first(count));
    rest = rest.subspan(count);
  }
}

}  // namespace tenfuse::webgpu
