#include <bit>

#include "tenfuse/program.hpp"

namespace tenfuse {

uint64_t random_bits(uint64_t key, uint64_t counter) {
  constexpr std::array kRotations = {13, 15, 26, 6, 17, 29, 16, 24};
  const auto low = static_cast<uint32_t>(key);
  const auto high = static_cast<uint32_t>(key >> 32);
  const std::array<uint32_t, 3> schedule = {low, high, low ^ high ^ 0x1BD11BDAU};
  uint32_t first = static_cast<uint32_t>(counter) + low;
  uint32_t second = static_cast<uint32_t>(counter >> 32) + high;
  for (uint32_t round = 1; round <= 20; ++round) {
    first += second;
    second = std::rotl(second, kRotations[(round - 1) % 8]) ^ first;
    if (round % 4 == 0) {
      const uint32_t injection = round / 4;
      first += schedule[injection % 3];
      second += schedule[(injection + 1) % 3] + injection;
    }
  }
  return uint64_t{first} << 32 | second;
}

}  // namespace tenfuse
