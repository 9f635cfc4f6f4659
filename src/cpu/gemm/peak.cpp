// The rate of a micro-kernel that touches no memory, which no GEMM can exceed.

#include <algorithm>
#include <chrono>

#include "core/fail.hpp"
#include "cpu/gemm/gemm.hpp"
#include "cpu/thread_pool.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cpu {

double measure_peak_flops(DType dtype) {
  if (dtype == DType::Bool) fail<DTypeMismatch>("measure_peak_flops", "there are no GEMMs of bool");
  const Machine machine = machine_for(dtype);
  const MicroKernel& kernel = machine.tiles != nullptr ? *machine.tiles : *machine.vector;
  const int threads = get_num_threads();
  constexpr int64_t kTasksPerThread = 32, kRounds = 1 << 16, kTrials = 8;
  const int64_t rounds = kRounds / kernel.granule;
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(threads * kTasksPerThread, threads, [&](int64_t /*task*/, int /*worker*/) {
      if (kernel.enter != nullptr) kernel.enter();
      kernel.spin(rounds);
      if (kernel.leave != nullptr) kernel.leave();
    });
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, 1 / time.count());
  }
  const int64_t per_round = kernel.rows * kernel.columns() * kernel.group * kernel.granule;
  return best * 2 * static_cast<double>(threads * kTasksPerThread * rounds * per_round);
}

}  // namespace tenfuse::cpu
