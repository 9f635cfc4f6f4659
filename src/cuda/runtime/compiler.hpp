#pragma once

#include <string>

#include "cuda/runtime/hardware.hpp"

namespace tenfuse::cuda {

/// Machine code for one architecture, with what ptxas says of it.
struct Cubin {
  std::string image{};
  /// The compiler's warnings and ptxas's report.
  std::string log{};
  int registers = 0;
  /// Spill stores plus spill loads.
  int spill_bytes = 0;
  /// Local memory for each thread, spills included.
  int stack_bytes = 0;
};

/// Compiles C++20 `source`, which may include any file of `kernels/` by name. A function with no
/// execution space is a device function. `architecture` is "sm_80", "sm_90a", ... Unless
/// `contracts`, a product and a sum become one FMA only where the source says so.
///
/// Needs no GPU, and runs on several threads at once. Throws BackendUnavailable if there is no
/// NVRTC, or with its log if it rejects the source.
Cubin compile(const std::string& source, const std::string& architecture, bool contracts = true);

/// Throws BackendUnavailable, with what to install, unless there is an NVRTC that knows the GPU.
void check_compiles_for(const Hardware& gpu);

/// "NVRTC 13.0". Throws BackendUnavailable with what to install.
std::string compiler_name();

/// All that decides a cubin besides its source and architecture: the compiler's version, its
/// options and a hash of the embedded files.
const std::string& compiler_fingerprint();

}  // namespace tenfuse::cuda
