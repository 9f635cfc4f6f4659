#include "host_cpu.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

namespace tenfuse::python {
namespace {

/// What `#pragma omp parallel` compiles to. GCC's, LLVM's and Intel's runtimes all have it.
using Parallel = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
Parallel parallel = nullptr;

// The team has its default size, since a smaller one makes libgomp end the other threads.
void run_on_team(void (*work)(void*), void* data) { parallel(work, data, 0, 0); }

}  // namespace

void find_openmp(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return;
  parallel = reinterpret_cast<Parallel>(dlsym(library, "GOMP_parallel"));
  pthread_atfork(nullptr, nullptr, [] { parallel = nullptr; });
}

decltype(ExecutionContext::run_on_threads) openmp_threads() {
  return parallel == nullptr ? nullptr : &run_on_team;
}

void advise_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(block);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (start + bytes) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace tenfuse::python
