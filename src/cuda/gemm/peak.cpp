#include <algorithm>
#include <memory>

#include "cuda/gemm/gemm.hpp"
#include "cuda/gemm/select.hpp"
#include "cuda/gemm/source.hpp"

namespace tenfuse::cuda {
namespace {

// The launch of gemm/peak.cuh.
constexpr unsigned kThreads = 256;
constexpr unsigned kBlocksPerMultiprocessor = 2;
constexpr int kRounds = 8192;

// The multiply-adds of one warp in one round.
double round_work(GemmKernel kernel, DType dtype) {
  const double depth = 32. / static_cast<double>(itemsize(dtype));
  if (kernel == GemmKernel::WarpgroupMma) return 4 * 16 * 128 * depth;
  return kernel == GemmKernel::WarpMma ? 8 * 16 * 8 * depth : 128 * 32;
}

using OwnedEvent = std::unique_ptr<EventTag, Status (*)(Event)>;

OwnedEvent record_event() {
  Event event = nullptr;
  check(driver().cuEventCreate(&event, 0), "creating an event");
  OwnedEvent owned(event, driver().cuEventDestroy);
  check(driver().cuEventRecord(event, current_stream()), "recording an event");
  return owned;
}

}  // namespace

double measure_peak_flops(Context& context, DType dtype) {
  const Hardware& hardware = context.hardware();
  const GemmKernel kernel = fastest_kernel(dtype, hardware, {.ceiling = arch_ceiling()});
  const Function function =
      context.kernel({"gemm_peak", {static_cast<int64_t>(kernel), static_cast<int64_t>(dtype)}},
                     [&] { return peak_source(kernel, dtype); });
  const unsigned blocks = kBlocksPerMultiprocessor * hardware.multiprocessors;
  const std::shared_ptr<Storage> sink = allocate_storage(context.device(), blocks * kThreads * 8);

  double best = 0;
  for (int attempt = 0; attempt < 4; ++attempt) {
    const OwnedEvent start = record_event();
    context.launch(function, {.grid = {blocks}, .block = {kThreads}}, kRounds, sink->handle());
    const OwnedEvent end = record_event();
    check(driver().cuEventSynchronize(end.get()), "measuring the peak");
    float milliseconds = 0;
    check(driver().cuEventElapsedTime(&milliseconds, start.get(), end.get()), "measuring the peak");
    const double flops = 2 * round_work(kernel, dtype) * kRounds * blocks * kThreads / 32;
    best = std::max(best, flops / milliseconds * 1e3);
  }
  return best;
}

}  // namespace tenfuse::cuda
