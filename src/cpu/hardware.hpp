#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "platform/processor.hpp"

namespace tenfuse::cpu {

/// A set of kernels. `Amx` is `Avx512` with tile kernels for bfloat16 and 8-bit GEMMs.
enum class Isa : uint8_t { Scalar, Avx2, Avx512, Amx, Neon };

/// As TENFUSE_CPU_ISA spells it.
std::string_view name(Isa isa);

/// The set that `wish` names, or with no wish the best that `features` allow. Throws
/// InvalidArgument for an unknown name, and BackendUnavailable for a set that the processor lacks.
Isa choose_isa(const std::optional<std::string>& wish, const platform::ProcessorFeatures& features);

struct Hardware {
  Isa isa = Isa::Scalar;
  platform::ProcessorFeatures features{};
  platform::CacheSizes caches{};
};

/// This machine, under TENFUSE_CPU_ISA as it was on the first call. Throws as `choose_isa` does.
const Hardware& hardware();

}  // namespace tenfuse::cpu
