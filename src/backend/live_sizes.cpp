#include "backend/live_sizes.hpp"

#include <algorithm>
#include <vector>

namespace tenfuse {
namespace {

int64_t live_size(Backend& backend, const View& live, int64_t whole) {
  if (live.storage == nullptr) return whole;
  int32_t size = 0;
  backend.download(*live.storage, live.byte_offset, &size, sizeof size);
  return std::clamp<int64_t>(size, 0, whole);
}

std::vector<View> first_rows(std::span<const View> views, int64_t rows) {
  std::vector<View> cut(views.begin(), views.end());
  for (View& view : cut) view.shape[0] = rows;
  return cut;
}

}  // namespace

void run_live_part(Backend& backend, const GemmDesc& desc,
                   const std::function<void(const GemmDesc&)>& run) {
  const int64_t m = live_size(backend, desc.live_m, desc.m());
  if (m == 0) return;
  const int64_t k = live_size(backend, desc.live_k, desc.k());
  const std::vector<View> inputs = first_rows(desc.inputs, m);
  const std::vector<View> outputs = first_rows(desc.outputs, m);
  GemmDesc part{desc.program, desc.a, desc.b, inputs, desc.scalars, outputs, desc.preference};
  part.a.shape = {m, k};
  part.b.shape[0] = k;
  run(part);
}

}  // namespace tenfuse
