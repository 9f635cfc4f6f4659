// Takes the place of the library layer in a build with the CPU backend alone.

#include "cpu/provider.hpp"

namespace tenfuse {

std::span<const Provider> builtin_providers() {
  static const Provider provider = cpu::provider();
  return {&provider, 1};
}

}  // namespace tenfuse
