#include "webgpu/launch.hpp"

#include "core/arithmetic.hpp"
#include "webgpu/hardware.hpp"

namespace tenfuse::webgpu {
namespace {

int64_t offset_of(const Shape& origin, const Strides& strides) {
  int64_t offset = 0;
  for (int64_t axis = 0; axis < origin.size(); ++axis) offset += origin[axis] * strides[axis];
  return offset;
}

}  // namespace

void Launch::one_thread_per_place() {
  const int64_t items = grid.numel();
  settings.push_back({"threads", kWorkgroupThreads});
  arguments.push_back({"items", items});
  workgroups = ceil_div(items, kWorkgroupThreads);
}

void Launch::set_width(int width) {
  settings.insert(settings.end(), {{"width", width}, {"wide", width > 1}});
}

Box Box::on_axes(std::initializer_list<int64_t> axes) const {
  Box part;
  for (const int64_t axis : axes) {
    part.origin.push_back(origin[axis]);
    part.shape.push_back(shape[axis]);
  }
  return part;
}

Box Box::in_chunks(int64_t axis, int64_t chunk) const {
  Box chunks = *this;
  chunks.origin[axis] /= chunk;
  chunks.shape[axis] = ceil_div(shape[axis], chunk);
  return chunks;
}

View slice(const View& view, const Box& box) {
  View part = view;
  part.byte_offset += offset_of(box.origin, view.strides) * itemsize(view.dtype);
  part.shape = box.shape;
  return part;
}

bool is_packed(const View& view, int64_t axis) {
  const int64_t bytes = itemsize(view.dtype);
  if (axis < 0) axis += view.shape.size();
  if (bytes > 4 || view.byte_offset % (4 * bytes) != 0) return false;
  if (view.strides[axis] != 1 || view.shape[axis] % 4 != 0) return false;
  for (int64_t other = 0; other < view.shape.size(); ++other) {
    if (other != axis && view.shape[other] > 1 && view.strides[other] % 4 != 0) return false;
  }
  return true;
}

}  // namespace tenfuse::webgpu
