#include "cuda/rows/map_list.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/kernels/rows/list_arguments.cuh"
#include "cuda/rows/lines.hpp"
#include "cuda/runtime/codegen.hpp"
#include "expr/program_data.hpp"

namespace tenfuse::cuda {
namespace {

// Enough that finding the block's map costs little beside them.
constexpr int64_t kElementsPerBlock = 4096;

static_assert(sizeof(arguments::MapList) + sizeof(PackedScalars) <= 4096);

MapListKernel select_kernel(const MapListDesc& desc, bool reduces) {
  const MapDesc& first = desc.maps[0];
  MapListKernel kernel{first.program, 1, desc.single_inputs};
  int64_t widest = 1;
  for (size_t slot = 0; slot < first.inputs.size(); ++slot) {
    if ((kernel.singles >> slot & 1) == 0)
      widest = std::max(widest, itemsize(first.inputs[slot].dtype));
  }
  for (const View& output : first.outputs)
    widest = std::max(widest, reduces ? 1 : itemsize(output.dtype));
  kernel.width = static_cast<int>(kPackBytes / widest);
  return kernel;
}

}  // namespace

std::string MapListKernel::source() const {
  return concat(program_source(program), "constexpr int kWidth = ", width,
                ";\nconstexpr uint32 kSingles = ", singles,
                ";\nconstexpr bool kReduces = ", has_reduction(program),
                ";\n#include \"rows/map_list.cuh\"\n");
}

void launch_map_list(Context& context, const MapListDesc& desc) {
  const MapDesc& first = desc.maps[0];
  const bool reduces = has_reduction(first.program);
  const MapListKernel kernel = select_kernel(desc, reduces);
  const Function function = context.kernel({"map_list", {first.program.id(), kernel.singles}}, [&] {
    return KernelSource(kernel.source(), {first.program});
  });
  const PackedScalars scalars = pack_scalars(first.program, first.scalars);

  const int64_t entry_words =
      arguments::kFirstAddress + std::ssize(first.inputs) + std::ssize(first.outputs);
  const int64_t count = std::ssize(desc.maps);
  const int64_t each = ceil_div(count, ceil_div(count, arguments::kListWords / entry_words));
  for (int64_t start = 0; start < count; start += each) {
    arguments::MapList list{.maps = std::min(each, count - start), .words = {}};
    int64_t blocks = 0;
    long long* entry = list.words;
    for (const MapDesc& map : desc.maps.subspan(start, list.maps)) {
      const int64_t run = reduces ? map.shape[1] : kElementsPerBlock;
      entry[arguments::kFirstBlock] = blocks;
      entry[arguments::kElements] = map.shape.numel();
      entry[arguments::kRun] = run;
      entry += arguments::kFirstAddress;
      for (const std::span<const View> views : {map.inputs, map.outputs}) {
        for (const View& view : views) *entry++ = reinterpret_cast<intptr_t>(view.data());
      }
      blocks += ceil_div(map.shape.numel(), run);
    }
    context.launch(function, launch_of(blocks * arguments::kThreads), list, scalars);
  }
}

}  // namespace tenfuse::cuda
