#include "cuda/rows/norm_gradients.hpp"

#include <algorithm>
#include <memory>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/kernels/rows/norm_arguments.cuh"
#include "cuda/rows/reduce.hpp"
#include "cuda/runtime/codegen.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cuda {
namespace {

using arguments::DenseRows;

constexpr int64_t kWarpThreads = 32;
// About what a large GPU holds at once. It is fixed, since the order of the sums follows from it.
constexpr int64_t kThreadsInAll = 1 << 17;
// With fewer, the blocks' sums would be much of the traffic.
constexpr int64_t kFewestRows = 8;

int64_t most_threads(bool centered) { return centered ? 512 : 1024; }

bool is_packed(const View& view) {
  if (view.storage == nullptr) return true;
  const int64_t row_bytes = view.shape.size() == 2 ? view.strides[0] * itemsize(view.dtype) : 0;
  return view.strides[-1] == 1 && common_alignment(view.data(), {row_bytes}) == kPackBytes;
}

DenseRows dense_rows(const View& view) {
  if (view.storage == nullptr) return {};
  return {reinterpret_cast<char*>(view.data()), view.strides[0] * itemsize(view.dtype)};
}

}  // namespace

std::string NormGradientsKernel::source() const {
  return concat(defining_t(dtype), "constexpr int kWidth = ", kPackBytes / itemsize(dtype),
                ", kBlock = ", threads, ";\nconstexpr bool kCentered = ", centered,
                ", kAdds = ", adds, ", kOfWeight = ", of_weight, ", kOfBias = ", of_bias,
                ";\n#include \"rows/norm_gradients.cuh\"\n");
}

bool supports_norm_gradients(const NormGradientsDesc& desc) {
  const NormBackwardDesc& norm = desc.backward;
  const int64_t bytes = norm.input.shape[1] * itemsize(norm.input.dtype);
  const int64_t packs = bytes / kPackBytes;
  return bytes % kPackBytes == 0 && packs >= kWarpThreads && packs <= most_threads(norm.centered) &&
         is_packed(norm.grad) && is_packed(norm.input) && is_packed(norm.weight) &&
         is_packed(desc.addend) && norm.statistics.strides[1] == 1;
}

void launch_norm_gradients(Context& context, const NormGradientsDesc& desc) {
  const NormBackwardDesc& norm = desc.backward;
  const DType dtype = norm.input.dtype, wide = compute_type(dtype);
  const int64_t rows = norm.input.shape[0], extent = norm.input.shape[1];
  const int64_t threads = round_up(extent * itemsize(dtype) / kPackBytes, kWarpThreads);
  const NormGradientsKernel kernel{dtype,
                                   static_cast<int>(threads),
                                   norm.centered,
                                   desc.addend.storage != nullptr,
                                   desc.d_weight.storage != nullptr,
                                   desc.d_bias.storage != nullptr};
  const Function function = context.kernel({"norm_gradients",
                                            {static_cast<int64_t>(dtype), threads, kernel.centered,
                                             kernel.adds, kernel.of_weight, kernel.of_bias}},
                                           [&] { return kernel.source(); });

  const int64_t rows_per_block = round_up(
      std::max(ceil_div(rows, kThreadsInAll / threads), kFewestRows), arguments::kNormRows);
  const LineShape partial{1, ceil_div(rows, rows_per_block), extent};
  const int64_t row_bytes = extent * itemsize(wide);
  std::shared_ptr<Storage> scratch[2];
  const auto sums_for = [&](int index, bool wanted) -> DenseRows {
    if (!wanted) return {};
    scratch[index] = allocate_storage(context.device(), partial.extent * row_bytes);
    return {static_cast<char*>(scratch[index]->handle()), row_bytes};
  };
  const arguments::NormGradientArguments views{.rows = rows,
                                               .extent = static_cast<int>(extent),
                                               .rows_per_block = static_cast<int>(rows_per_block),
                                               .grad = dense_rows(norm.grad),
                                               .input = dense_rows(norm.input),
                                               .addend = dense_rows(desc.addend),
                                               .result = dense_rows(norm.result),
                                               .statistics = dense_rows(norm.statistics),
                                               .weight = dense_rows(norm.weight).data,
                                               .d_weight = sums_for(0, kernel.of_weight),
                                               .d_bias = sums_for(1, kernel.of_bias)};
  context.launch(function,
                 {.grid = linear_grid(partial.extent),
                  .block = {static_cast<unsigned>(threads)},
                  .overlap = true},
                 views);

  const auto finish = [&](const DenseRows& sums, const View& total) {
    if (sums.data == nullptr) return;
    reduce_lines(context, {.input = wide, .output = dtype}, partial,
                 dense_lines(sums.data, partial, itemsize(wide)), total.data());
  };
  finish(views.d_weight, desc.d_weight);
  finish(views.d_bias, desc.d_bias);
}

}  // namespace tenfuse::cuda
