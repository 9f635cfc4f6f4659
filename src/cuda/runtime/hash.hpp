#pragma once

#include <cstdint>
#include <string_view>

namespace tenfuse::cuda {

/// FNV-1a. Pass an earlier result as `hash` to go on from it.
constexpr uint64_t hash_bytes(std::string_view bytes, uint64_t hash = 0xcbf29ce484222325) {
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

}  // namespace tenfuse::cuda
