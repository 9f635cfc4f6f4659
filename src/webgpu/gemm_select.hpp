#pragma once

// Which kernel serves a GEMM: a pure function of the problem and the hardware.

#include <optional>
#include <span>

#include "tenfuse/dtype.hpp"
#include "tenfuse/gemm_sku.hpp"
#include "webgpu/hardware.hpp"

namespace tenfuse::webgpu {

/// A shape of gemm_tiled.wgsl.
struct Tile {
  int m;
  int n;
  /// 8, 16 or 32.
  int k;
  /// A thread's results, in blocks of 4 x 4.
  int quads_m;
  int quads_n;
  /// Two stages of workgroup memory save a barrier per step.
  int stages;
  /// An estimate of its speed on a full GPU, as a share of the first tile's.
  double efficiency;
  /// Whether it pays only where A needs no transposing.
  bool for_column_major_a = false;

  constexpr int threads() const { return m / (4 * quads_m) * (n / (4 * quads_n)); }
  /// Each operand's stage is padded by eight vectors.
  constexpr int64_t workgroup_bytes() const { return stages * ((m + n) * k * 4 + 2 * 8 * 16); }
};

std::span<const Tile> tiles();

struct GemmProblem {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  DType dtype = DType::Float32;
  bool a_is_column_major = false;
  /// The most steps of k over which both operands fit a binding.
  int64_t longest_chunk = INT64_MAX;
  /// Whether k may be split where it need not be.
  bool may_split = true;
};

struct GemmKernel {
  /// Without one, each thread computes one result straight from memory.
  std::optional<Tile> tile{};
  /// The steps of k in one split. If there are several, they are reduced in order, and
  /// the epilogue follows as a `map`.
  int64_t chunk = 0;
  /// Whether a tile's steps are spelled out, which a software driver compiles slowly.
  bool unrolled = false;
};

GemmKernel select_gemm(const GemmProblem& problem, const Hardware& hardware);
KernelChoice explain(const GemmKernel& kernel, const GemmProblem& problem);

}  // namespace tenfuse::webgpu
