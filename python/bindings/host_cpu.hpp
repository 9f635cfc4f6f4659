#pragma once

// What makes the CPU backend fast on another framework's threads and memory.

#include <cstdint>
#include <string>

#include "tenfuse/backend.hpp"

namespace tenfuse::python {

/// Finds the OpenMP runtime that the loaded library at `path` uses, if any.
void find_openmp(const std::string& path);
/// Runs work on that runtime's threads. Null if there is none, or if its threads have been left
/// behind by a `fork`.
decltype(ExecutionContext::run_on_threads) openmp_threads();

/// Asks for huge pages under a large block. It is often freshly mapped, and a fault for each small
/// page would take a tenth of a GEMM's time.
void advise_huge_pages(void* block, int64_t bytes);

}  // namespace tenfuse::python
