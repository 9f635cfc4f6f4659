#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "tenfuse/scalar_op.hpp"

namespace tenfuse {

/// Row-major (r) or column-major (c) for A, B and the output. `linear` is Rcr.
enum class LayoutSku : uint8_t { Rrr, Rcr, Crr, Ccr };

/// A family of CUDA kernels. Each also runs on the newer GPUs, but Sm90a only on Hopper.
enum class ArchSku : uint8_t { Sm80, Sm89, Sm90a };

/// What follows the GEMM.
class TENFUSE_API EpilogueKind {
 public:
  enum Value : uint8_t {
    Identity,
    Bias,
    BiasRelu,
    BiasGelu,
    BiasGeluTanh,
    BiasSilu,
    BiasSigmoid,
    BiasTanh,
    BiasResidual,
    Custom,
  };

  constexpr EpilogueKind(Value value = Identity) : value_(value) {}
  constexpr operator Value() const { return value_; }

  bool requires_bias() const { return value_ != Identity && value_ != Custom; }
  Activation activation() const;

 private:
  Value value_;
};

/// Wishes about a kernel.
struct GemmPreference {
  /// Pins the CUDA kernel family. One that cannot serve the problem throws InvalidArgument.
  std::optional<ArchSku> arch{};
  /// Lets a float32 GEMM round its operands to TF32.
  bool allow_tf32 = false;
};

struct GemmTile {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
};

/// What a backend chose for a problem.
struct KernelChoice {
  /// Set on CUDA.
  std::optional<ArchSku> arch{};
  /// The kernel family in words: "avx2", "sm90a", "wgsl".
  std::string target{};
  GemmTile tile{};
  /// Why, in a few lines.
  std::string reason{};
};

struct GemmSku : KernelChoice {
  LayoutSku layout = LayoutSku::Rrr;
  EpilogueKind epilogue{};
};

TENFUSE_API std::string_view name(LayoutSku layout);
TENFUSE_API std::string_view name(ArchSku arch);
TENFUSE_API std::string_view name(EpilogueKind::Value kind);

}  // namespace tenfuse
