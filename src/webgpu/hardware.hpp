#pragma once

#include <cstdint>

namespace tenfuse::webgpu {

/// In order of preference.
enum class AdapterKind : uint8_t { Discrete, Integrated, Software };

/// Threads in a workgroup of every kernel but the tiled GEMM: the most that WebGPU guarantees.
inline constexpr int kWorkgroupThreads = 256;

/// What the choice of a kernel depends on. The defaults are the limits that WebGPU guarantees.
struct Hardware {
  AdapterKind kind = AdapterKind::Integrated;
  int64_t buffer_bytes = int64_t{256} << 20;
  /// The most of one buffer that a kernel can see at once.
  int64_t binding_bytes = int64_t{128} << 20;
  int64_t storage_bindings = 8;
  int64_t workgroup_bytes = 16384;

  /// How many workgroups run side by side. WebGPU does not tell, so this is typical of the kind.
  constexpr int64_t cores() const {
    switch (kind) {
      case AdapterKind::Discrete:
        return 128;
      case AdapterKind::Integrated:
        return 16;
      case AdapterKind::Software:
        break;
    }
    return 2;
  }

  /// Enough threads to hide the latency of memory.
  constexpr int64_t busy_threads() const {
    return cores() * (kind == AdapterKind::Software ? kWorkgroupThreads : 1024);
  }
};

}  // namespace tenfuse::webgpu
