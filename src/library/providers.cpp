#include <array>

#include "cpu/provider.hpp"
#include "cuda/provider.hpp"
#include "tenfuse/runtime.hpp"
#include "webgpu/provider.hpp"

namespace tenfuse {

std::span<const Provider> builtin_providers() {
  static const std::array providers = {cpu::provider(), cuda::provider(), webgpu::provider(),
                                       webgpu::metal_provider()};
  return providers;
}

std::string_view version() { return TENFUSE_VERSION; }

}  // namespace tenfuse
