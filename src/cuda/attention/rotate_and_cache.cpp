#include "cuda/attention/rotate_and_cache.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/attention/launch.hpp"
#include "cuda/runtime/codegen.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cuda {

std::string rotate_and_cache_source(const Program& program) {
  std::string operands;
  for (const ProgramArgument& input : program.inputs()) operands += concat(input.operand, ", ");
  return concat(program_source(program), "using Element = Program::Output<0>;\n",
                "constexpr int kOperands[] = {", operands,
                "};\n#include \"attention/rotate_and_cache.cuh\"\n");
}

void launch_rotate_and_cache(Context& context, const IndexFaults& faults,
                             const RotateAndCacheDesc& desc) {
  constexpr int64_t kMostPairsOfARow = int64_t{65535} * arguments::kThreads;
  const Shape &query = desc.query.shape, &value = desc.value.shape;
  const int64_t pairs_of_head = ceil_div(std::max(query[3], value[3]), 2);
  const int64_t pairs = pairs_of_head * (query[1] + 2 * value[1]);
  if (pairs > kMostPairsOfARow) {
    fail<InvalidArgument>(desc.op, "a row's heads have ", 2 * pairs,
                          " features; on CUDA the most is ", 2 * kMostPairsOfARow);
  }
  Dim3 grid = linear_grid(query[0] * query[2]);
  grid.y = ceil_div(pairs, arguments::kThreads);

  const auto small = [](int64_t size) { return static_cast<int>(size); };
  const arguments::Strided starts = strided(desc.starts);
  const arguments::RotateAndCache call{
      .sources = {strided(desc.query), strided(desc.key), strided(desc.value)},
      .targets = {strided(desc.output), strided(desc.keys), strided(desc.values)},
      .heads = {small(query[1]), small(value[1]), small(value[1])},
      .widths = {small(query[3]), small(query[3]), small(value[3])},
      .tables = {strided(desc.cos), strided(desc.sin)},
      .rows = small(query[2]),
      .pairs_of_head = small(pairs_of_head),
      .turning_pairs = small(desc.cos.shape[3]),
      .interleaved = desc.interleaved,
      .starts = reinterpret_cast<const long long*>(starts.data),
      .start = starts.data == nullptr ? desc.common_start : starts.batch,
      .capacity = desc.keys.shape[2],
      .fault = faults.address(),
      .op = desc.op};
  const Function function = context.kernel(
      {"rotate_and_cache", {desc.program.id()}, !get_batch_invariant()},
      [&] { return KernelSource(rotate_and_cache_source(desc.program), {desc.program}); });
  context.launch(function, {.grid = grid, .block = {arguments::kThreads}, .overlap = true}, call);
}

}  // namespace tenfuse::cuda
