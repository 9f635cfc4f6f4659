#include <vector>

#include "backend/provider.hpp"
#include "tenfuse/runtime.hpp"

#ifdef TENFUSE_HAS_cpu
#include "cpu/provider.hpp"
#endif
#ifdef TENFUSE_HAS_cuda
#include "cuda/provider.hpp"
#endif
#ifdef TENFUSE_HAS_webgpu
#include "webgpu/provider.hpp"
#endif

namespace tenfuse {

std::span<const Provider> builtin_providers() {
  static const std::vector<Provider> providers = {
#ifdef TENFUSE_HAS_cpu
      cpu::provider(),
#endif
#ifdef TENFUSE_HAS_cuda
      cuda::provider(),
#endif
#ifdef TENFUSE_HAS_webgpu
      webgpu::provider(),
      webgpu::metal_provider(),
#endif
  };
  return providers;
}

std::string_view version() { return TENFUSE_VERSION; }

}  // namespace tenfuse
