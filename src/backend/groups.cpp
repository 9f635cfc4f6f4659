#include "backend/groups.hpp"

#include <algorithm>
#include <vector>

#include "expr/compile.hpp"

namespace tenfuse {
namespace {

View entry(View view, int64_t group) {
  view.byte_offset += group * view.strides[0] * itemsize(view.dtype);
  view.shape.erase(0);
  view.strides.erase(0);
  return view;
}

View part(View view, int64_t axis, int64_t begin, int64_t end) {
  if (begin < end) view.byte_offset += begin * view.strides[axis] * itemsize(view.dtype);
  view.shape[axis] = end - begin;
  return view;
}

}  // namespace

void run_each_group(Backend& backend, const GroupedGemmDesc& desc) {
  const GemmDesc& gemm = desc.gemm;
  const bool cuts_rows = desc.axis == GroupedAxis::M;
  std::vector<int32_t> ends(desc.groups());
  backend.download(*desc.ends.storage, desc.ends.byte_offset, ends.data(),
                   std::ssize(ends) * itemsize(DType::Int32));
  int64_t end = 0;
  for (int64_t group = 0; group < desc.groups(); ++group) {
    const int64_t begin = end;
    end = std::clamp<int64_t>(ends[group], begin, cuts_rows ? gemm.m() : gemm.k());
    if (cuts_rows && begin == end) continue;
    const auto own = [&](std::span<const View> views) {
      std::vector<View> parts;
      for (const View& view : views)
        parts.push_back(cuts_rows ? part(entry(view, group), 0, begin, end) : entry(view, group));
      return parts;
    };
    const View b = entry(gemm.b, group);
    backend.gemm({gemm.program, part(entry(gemm.a, group), cuts_rows ? 0 : 1, begin, end),
                  cuts_rows ? b : part(b, 0, begin, end), own(gemm.inputs), gemm.scalars,
                  own(gemm.outputs), gemm.preference});
  }
  if (cuts_rows) zero_rows(backend, desc, end);
}

void zero_rows(Backend& backend, const GroupedGemmDesc& desc, int64_t first_row) {
  if (first_row == desc.gemm.m()) return;
  for (const View& output : desc.gemm.outputs) {
    const View rows = part(entry(output, 0), 0, first_row, desc.gemm.m());
    const Formula& zero = cached_formula([](DType dtype) { return Result{0, dtype}; }, rows.dtype);
    backend.map({.program = zero.for_operands({}), .shape = rows.shape, .outputs = {&rows, 1}});
  }
}

}  // namespace tenfuse
