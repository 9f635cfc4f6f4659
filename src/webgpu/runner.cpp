#include "webgpu/runner.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::webgpu {
namespace {

// A broadcast axis spans no memory, but its coordinates must still fit 32 bits.
constexpr int64_t kLongestAxis = int64_t{1} << 30;

/// Cuts on a round number where there is one, so that both halves stay aligned.
std::pair<Box, Box> halve(const Box& box, int64_t axis, int64_t granule) {
  int64_t granules = ceil_div(box.shape[axis], granule) / 2;
  for (const int64_t multiple : {4, 128}) {
    if (granules >= multiple) granules = granules / multiple * multiple;
  }
  std::pair halves(box, box);
  halves.first.shape[axis] = granules * granule;
  halves.second.origin[axis] += granules * granule;
  halves.second.shape[axis] -= granules * granule;
  return halves;
}

}  // namespace

int64_t longest_run(const View& view, int64_t axis, const Hardware& hardware) {
  const int64_t step = std::abs(view.strides[axis]) * itemsize(view.dtype);
  return step == 0 ? kLongestAxis : hardware.binding_bytes / 2 / step + 1;
}

Scratch Runner::scratch(DType dtype, const Shape& shape) const {
  std::shared_ptr<Storage> storage = allocate_storage(device_, shape.numel() * itemsize(dtype));
  const View view{storage.get(), 0, dtype, shape, contiguous_strides(shape)};
  return {std::move(storage), view};
}

Scratch Runner::scratch_lines(DType dtype, const Shape& shape) const {
  Scratch lines = scratch(dtype, shape);
  lines.view.strides = {shape[2] * shape[1], 1, shape[1]};
  return lines;
}

void Runner::run(const Shape& shape, const Shape& granules,
                 const std::function<Launch(const Box&)>& describe) {
  gpu_.check();
  run_box({Shape::filled(shape.size(), 0), shape}, granules, describe);
}

void Runner::run_box(const Box& box, const Shape& granules,
                     const std::function<Launch(const Box&)>& describe) {
  if (const Launch launch = describe(box); excess(launch, box) == 0) return dispatch(launch);

  std::optional<std::pair<Box, Box>> best;
  int64_t least_excess = 0;
  for (int64_t axis = 0; axis < box.shape.size(); ++axis) {
    const int64_t granule = granules.empty() ? 1 : granules[axis];
    if (box.shape[axis] <= granule) continue;
    const auto halves = halve(box, axis, granule);
    const int64_t left = std::max(excess(describe(halves.first), halves.first),
                                  excess(describe(halves.second), halves.second));
    if (!best || left < least_excess) {
      best = halves;
      least_excess = left;
    }
  }
  if (!best) {
    fail<InvalidArgument>(gpu_.name(), "a part of shape ", box.shape, " does not fit a binding of ",
                          hardware_.binding_bytes, " bytes");
  }
  run_box(best->first, granules, describe);
  run_box(best->second, granules, describe);
}

int64_t Runner::excess(const Launch& launch, const Box& box) const {
  int64_t total = launch.surplus_workgroups;
  for (const int64_t size : box.shape) total += std::max<int64_t>(0, size - kLongestAxis);
  for (const Operand& operand : launch.operands) {
    if (operand.role == Role::Position) continue;
    total += std::max<int64_t>(0, window_of(operand.view).bytes - hardware_.binding_bytes);
  }
  return total;
}

void Runner::dispatch(const Launch& launch) {
  const std::vector<Access> access = plan_access(launch);
  std::vector<Binding> bindings;
  bindings.reserve(access.size());
  for (size_t index = 0; index < access.size(); ++index) {
    if (!access[index].binds) continue;
    const Operand& operand = launch.operands[index];
    const Window window = window_of(operand.view);
    bindings.push_back({static_cast<Block*>(buffer_of(operand)), window.start, window.bytes});
  }
  if (std::ssize(bindings) > hardware_.storage_bindings) {
    fail<InvalidArgument>(gpu_.name(), "the expression reads and writes ", bindings.size(),
                          " tensors, but this adapter binds at most ", hardware_.storage_bindings,
                          "; split it in two");
  }
  const auto code = [&] {
    std::vector<bool> writable;
    for (const Access& each : access) {
      if (each.binds) writable.push_back(each.writable);
    }
    return Code(shader_source(launch, access), writable);
  };
  queue_.dispatch({.pipeline = *pipeline(shader_key(launch, access), code),
                   .bindings = bindings,
                   .arguments = argument_words(launch),
                   .workgroups = launch.workgroups,
                   .work = launch.work});
}

std::shared_ptr<const Pipeline> Runner::pipeline(std::string key,
                                                 const std::function<Code()>& code) {
  gpu_.check();
  {
    const std::lock_guard lock(mutex_);
    if (auto found = pipelines_.find(key)) return found;
  }
  // Unlocked, so that other threads go on meanwhile. If two compile one kernel, the first is kept.
  const auto [source, writable] = code();
  auto compiled = std::make_shared<const Pipeline>(compile(gpu_, source, writable));
  const std::lock_guard lock(mutex_);
  return pipelines_.add(std::move(key), std::move(compiled));
}

}  // namespace tenfuse::webgpu
