#include "ops/core/map_list.hpp"

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>

#include "backend/dispatch.hpp"
#include "core/arithmetic.hpp"
#include "core/layout.hpp"
#include "expr/program_data.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/number_range.hpp"
#include "tenfuse/map_list_descriptor.hpp"
#include "tenfuse/ops/copy.hpp"

namespace tenfuse {
namespace {

constexpr int64_t kRun = MapListDesc::kMostColumns;

/// The memory of a contiguous tensor that a map uses.
struct Use {
  /// Its storage, on a device without addresses.
  uintptr_t space;
  uintptr_t first;
  uintptr_t end;
  bool is_read;
  size_t map;

  Use(const Tensor& x, bool is_read, size_t map)
      : space(has_addresses(x.device()) ? 0 : reinterpret_cast<uintptr_t>(x.storage().get())),
        first(space == 0 ? reinterpret_cast<uintptr_t>(x.data()) : x.byte_offset()),
        end(first + x.size() * itemsize(x.dtype())),
        is_read(is_read),
        map(map) {}
};

/// Whether what is written overlaps nothing, but for the very same memory that its own map reads.
bool are_independent(std::vector<Use> uses) {
  std::ranges::sort(uses, {},
                    [](const Use& use) { return std::tuple(use.space, use.first, use.is_read); });
  const Use* written = nullptr;
  uintptr_t space = 0, reach = 0;
  for (const Use& use : uses) {
    if (std::exchange(space, use.space) != use.space) {
      written = nullptr;
      reach = 0;
    }
    if (!use.is_read) {
      if (use.first < reach) return false;
      written = &use;
    } else if (written != nullptr && use.first < written->end &&
               std::tie(use.first, use.end, use.map) !=
                   std::tie(written->first, written->end, written->map)) {
      return false;
    }
    reach = std::max(reach, use.end);
  }
  return true;
}

/// A bit for each input that is one element; nothing if a list cannot hold such a map.
std::optional<uint32_t> single_inputs(const Program& program, const Shape& shape, Operands operands,
                                      std::span<const Tensor> targets) {
  if (shape.numel() == 0 || !fits_a_kernel(program) ||
      !std::ranges::all_of(targets, &Tensor::is_contiguous)) {
    return std::nullopt;
  }
  uint32_t singles = 0;
  for (size_t slot = 0; slot < program.inputs().size(); ++slot) {
    const ProgramArgument& input = program.inputs()[slot];
    if (input.source != InputSource::Memory) return std::nullopt;
    const Tensor& x = operands[input.operand].tensor();
    if (x.shape() == shape ? !x.is_contiguous() : x.size() != 1) return std::nullopt;
    if (x.shape() != shape) singles |= 1u << slot;
  }
  return singles;
}

bool is_same_number(const Scalar& a, const Scalar& b) {
  int64_t first = 0, second = 0;
  a.store(&first, a.dtype());
  b.store(&second, b.dtype());
  return a.dtype() == b.dtype() && first == second;
}

View view_of(const Tensor& x, const Shape& shape, const Strides& strides) {
  return {x.storage().get(), x.byte_offset(), x.dtype(), shape, strides};
}

}  // namespace

/// Maps that one MapListDesc can hold.
struct MapList::Batch {
  uint32_t singles;
  std::vector<const Map*> maps;

  bool takes(const Map& map, uint32_t its_singles) const {
    const Map& first = *maps[0];
    return *map.program == *first.program && its_singles == singles &&
           map.targets[0].device() == first.targets[0].device() &&
           std::ranges::all_of(map.program->scalars(), [&](const ProgramArgument& scalar) {
             return is_same_number(map.operands[scalar.operand].number(),
                                   first.operands[scalar.operand].number());
           });
  }
};

void MapList::add(const Formula& formula, Operands operands, autograd::TensorList targets) {
  check_numbers(op_, formula, operands);
  for (const Tensor& target : targets) check_writable_tensor(op_, target);
  maps_.push_back({&formula,
                   &program_for(formula, operands),
                   targets[0].shape(),
                   {operands.begin(), operands.end()},
                   {targets.begin(), targets.end()}});
}

int64_t MapList::run_count(const Tensor& x) { return ceil_div(x.size(), kRun); }

void MapList::add_totals(const Formula& formula, const Tensor& x, Operands numbers,
                         const Tensor& totals) {
  const Tensor dense = contiguous(x.detach());
  const auto matrix = [](const Tensor& of, int64_t first, int64_t rows, int64_t columns) {
    return Tensor(of.storage(), of.dtype(), {rows, columns}, {columns, 1},
                  of.byte_offset() + first * itemsize(of.dtype()));
  };
  const auto add_rows = [&](int64_t first, int64_t rows, int64_t columns) {
    if (rows * columns == 0) return;
    std::vector<Operand> operands = {matrix(dense, first * kRun, rows, columns)};
    operands.insert(operands.end(), numbers.begin(), numbers.end());
    maps_.push_back({&formula,
                     &program_for(formula, operands),
                     {rows, columns},
                     operands,
                     {matrix(totals, first, rows, 1)}});
  };
  add_rows(0, x.size() / kRun, kRun);
  add_rows(x.size() / kRun, 1, x.size() % kRun);
}

void MapList::run() const {
  std::vector<Batch> batches;
  std::vector<const Map*> others;
  std::vector<Use> uses;
  for (size_t i = 0; i < maps_.size(); ++i) {
    const Map& map = maps_[i];
    const std::optional<uint32_t> singles =
        single_inputs(*map.program, map.shape, map.operands, map.targets);
    if (!singles) {
      others.push_back(&map);
      continue;
    }
    for (const ProgramArgument& input : map.program->inputs())
      uses.emplace_back(map.operands[input.operand].tensor(), true, i);
    for (const Tensor& target : map.targets) uses.emplace_back(target, false, i);
    const auto batch =
        std::ranges::find_if(batches, [&](const Batch& each) { return each.takes(map, *singles); });
    if (batch == batches.end()) {
      batches.push_back({*singles, {&map}});
    } else {
      batch->maps.push_back(&map);
    }
  }
  if (!are_independent(std::move(uses))) {
    for (const Map& map : maps_) run_alone(map);
    return;
  }
  for (const Batch& batch : batches) run_together(batch);
  for (const Map* map : others) run_alone(*map);
}

void MapList::run_alone(const Map& map) const {
  if (has_reduction(*map.program)) {
    launch_map(op_, *map.program, map.shape, map.operands, map.targets);
  } else {
    write_map(op_, *map.formula, map.operands, map.targets);
  }
}

void MapList::run_together(const Batch& batch) const {
  const Map& first = *batch.maps[0];
  const Program& program = *first.program;
  const bool reduces = has_reduction(program);
  const size_t inputs = program.inputs().size(), outputs = program.outputs().size();
  std::vector<Scalar> scalars;
  for (const ProgramArgument& scalar : program.scalars())
    scalars.push_back(first.operands[scalar.operand].number());

  std::vector<View> views;
  views.reserve(batch.maps.size() * (inputs + outputs));
  std::vector<MapDesc> descs;
  descs.reserve(batch.maps.size());
  for (const Map* map : batch.maps) {
    const Shape shape = reduces ? map->shape : Shape{map->shape.numel()};
    const Strides dense = contiguous_strides(shape), still = Strides::filled(shape.size(), 0);
    for (size_t slot = 0; slot < inputs; ++slot) {
      views.push_back(view_of(map->operands[program.inputs()[slot].operand].tensor(), shape,
                              (batch.singles >> slot & 1) != 0 ? still : dense));
    }
    for (const Tensor& target : map->targets)
      views.push_back(view_of(target, shape, reduces ? Strides{1, 0} : dense));
    const std::span<const View> own = std::span(views).last(inputs + outputs);
    descs.push_back({program, shape, own.first(inputs), scalars, own.last(outputs)});
  }
  dispatch(MapListDesc{descs, batch.singles});
  for (const Map* map : batch.maps) {
    for (const Tensor& target : map->targets) target.storage()->mark_written();
  }
}

}  // namespace tenfuse
