#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tenfuse/device.hpp"

namespace tenfuse {

/// Running counts for the whole process.
struct Stats {
  /// Kernels asked of a backend. One that splits a long sum adds up its parts within that call.
  int64_t launches = 0;
  /// Kernels that a backend lacked, and that ran on the CPU instead.
  int64_t cpu_fallbacks = 0;
  /// GPU kernels compiled; one found in the disk cache is not.
  int64_t compiles = 0;
  /// The most memory that tensors and scratch held at once, over all devices.
  int64_t peak_bytes = 0;
  /// What they hold now.
  int64_t live_bytes = 0;
};

TENFUSE_API Stats stats();
/// Zeroes the counts, and lowers `peak_bytes` to `live_bytes`.
TENFUSE_API void reset_stats();

/// The CPU backend's threads, the caller's included. The default is `TENFUSE_NUM_THREADS`, else the
/// processors that this process may use. Results do not depend on it.
TENFUSE_API void set_num_threads(int count);
TENFUSE_API int get_num_threads();

/// Lets float32 GEMMs round their operands to TF32 on a GPU that has it. Off by default.
TENFUSE_API void set_allow_tf32(bool allow);
TENFUSE_API bool get_allow_tf32();

/// Lets a GEMM with a quantized weight round its other operand to 8 bits. Off by default.
TENFUSE_API void set_allow_int8_activations(bool allow);
TENFUSE_API bool get_allow_int8_activations();

/// While it is on, a row's result has the same bits whatever other rows are in the call, for GEMMs,
/// reductions, norms, softmax and attention. On a device that cannot promise that, those ops then
/// throw NotImplemented. Off by default.
TENFUSE_API void set_batch_invariant(bool on);
TENFUSE_API bool get_batch_invariant();

/// Waits for the work that `device` has been given, and throws what it has found wrong.
TENFUSE_API void synchronize(Device device = {});
/// Gives the memory that `device` has cached back to the system.
TENFUSE_API void empty_cache(Device device = {});

/// Every device that can be used, sorted. This looks for GPUs.
TENFUSE_API std::vector<Device> registered_devices();
/// The first CUDA device, else the first real WebGPU adapter, else the CPU.
TENFUSE_API Device best_device();

struct DeviceReport {
  Device device{};
  bool available = false;
  /// What the device is, or why it is missing and what to install.
  std::string detail{};
};

/// Each usable device, and each kind of GPU of which there is none.
TENFUSE_API std::vector<DeviceReport> device_reports();

/// Adds a folder in which to look for NVRTC and wgpu-native, before the system's places.
TENFUSE_API void add_library_directory(const std::string& directory);

/// "major.minor.patch".
TENFUSE_API std::string_view version();

}  // namespace tenfuse
