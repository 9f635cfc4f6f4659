#include <array>

#include "cpu/provider.hpp"
#include "tenfuse/runtime.hpp"

#ifndef TENFUSE_CPU_ONLY
#include "cuda/provider.hpp"
#include "webgpu/provider.hpp"
#endif

namespace tenfuse {

std::span<const Provider> builtin_providers() {
#ifdef TENFUSE_CPU_ONLY
  static const std::array providers = {cpu::provider()};
#else
  static const std::array providers = {cpu::provider(), cuda::provider(), webgpu::provider(),
                                       webgpu::metal_provider()};
#endif
  return providers;
}

std::string_view version() { return TENFUSE_VERSION; }

}  // namespace tenfuse
