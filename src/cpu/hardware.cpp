#include "cpu/hardware.hpp"

#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "platform/environment.hpp"

namespace tenfuse::cpu {
namespace {

constexpr const char* kVariable = "TENFUSE_CPU_ISA";
constexpr std::array kBestFirst = {Isa::Amx, Isa::Avx512, Isa::Avx2, Isa::Neon, Isa::Scalar};

bool is_supported(Isa isa, const platform::ProcessorFeatures& features) {
  switch (isa) {
    case Isa::Avx2:
      return features.avx2;
    case Isa::Avx512:
      return features.avx512;
    case Isa::Amx:
      return features.amx;
    case Isa::Neon:
      return features.neon;
    case Isa::Scalar:
      break;
  }
  return true;
}

std::string supported_names(const platform::ProcessorFeatures& features) {
  std::string names;
  for (const Isa isa : kBestFirst) {
    if (is_supported(isa, features)) names += concat(names.empty() ? "" : ", ", name(isa));
  }
  return names;
}

Hardware detect_hardware() {
  const std::optional<std::string> wish = platform::environment_variable(kVariable);
  platform::ProcessorFeatures features = platform::processor_features();
  features.amx = features.amx && choose_isa(wish, features) == Isa::Amx && platform::request_amx();
  return {choose_isa(wish, features), features, platform::cache_sizes()};
}

}  // namespace

std::string_view name(Isa isa) {
  constexpr std::array kNames = {"scalar", "avx2", "avx512", "amx", "neon"};
  return kNames[static_cast<size_t>(isa)];
}

Isa choose_isa(const std::optional<std::string>& wish,
               const platform::ProcessorFeatures& features) {
  const auto* found = std::ranges::find_if(
      kBestFirst, [&](Isa isa) { return wish ? *wish == name(isa) : is_supported(isa, features); });
  if (found == kBestFirst.end()) {
    fail<InvalidArgument>(kVariable, "'", wish.value_or(""), "' is not an instruction set; ",
                          "use one of ", supported_names(features));
  }
  if (!is_supported(*found, features)) {
    fail<BackendUnavailable>(kVariable, "this machine cannot run ", name(*found), "; use one of ",
                             supported_names(features));
  }
  return *found;
}

const Hardware& hardware() {
  static const Hardware detected = detect_hardware();
  return detected;
}

}  // namespace tenfuse::cpu
