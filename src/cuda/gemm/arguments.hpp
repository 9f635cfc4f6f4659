#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "cuda/gemm/tiling.hpp"
#include "cuda/runtime/driver.hpp"

namespace tenfuse::cuda {

/// A kernel's `struct Gemm` (gemm/problem.cuh), whose length depends on its batch axes and slots.
class GemmArguments {
 public:
  /// The most batch axes that a GEMM has, and one for split-K.
  static constexpr int kMaxBatchAxes = kMaxRank - 1;

  struct Header {
    int64_t m, n, k;
    int64_t k_span, k_step;
    int64_t batch_count;
    const void* live_m;
    const void* live_k;
    const void* group_ends;
  };

  /// Strides count elements. The batch's are as many as the kernel has axes.
  struct Operand {
    std::byte* data;
    int64_t row_stride;
    int64_t column_stride;
    std::span<const int64_t> batch_strides;
  };

  /// `batch` is padded with ones to `batch_axes`.
  GemmArguments(const Header& header, const Shape& batch, int batch_axes);

  /// Appends the next operand. `batch_strides` are for the last axes of `batch`; along any before
  /// them the operand is broadcast.
  void add(const void* data, int64_t row_stride, int64_t column_stride,
           std::span<const int64_t> batch_strides = {});
  void add(const View& view, bool transposed = false);

  Header header() const;
  int64_t batch_size(int axis) const { return words_[kHeaderWords + axis]; }
  Operand operand(int index) const;

  /// What the kernel takes.
  const auto& words() const { return words_; }

  /// The first GEMM, if the kernel computes a pair.
  const GemmDesc* first_of_pair = nullptr;

 private:
  static constexpr int kHeaderWords = sizeof(Header) / sizeof(int64_t);
  static constexpr int kMatrixWords = 3;
  static constexpr int kMaxOperands = 2 + kMaxInputs + kMaxOutputs;

  int first_word_of(int operand) const;

  std::array<int64_t, kHeaderWords + kMaxBatchAxes + kMaxOperands*(kMatrixWords + kMaxBatchAxes)>
      words_;
  int batch_axes_;
  int real_batch_axes_;
  int operands_ = 0;
};

/// The most dense inputs and outputs that the WarpgroupMma kernel has tensor maps for.
inline constexpr int kMaxDenseSlots = 14;

/// The WarpgroupMma kernel's `struct TensorMaps`.
using TensorMaps = std::array<TensorMap, 2 + kMaxDenseSlots>;

/// `windows` is read only if the problem has patches.
void encode_tensor_maps(const GemmProblem& problem, const Tiling& tiling,
                        const GemmArguments& arguments, TensorMaps& maps,
                        const Windows& windows = {});

/// The streaming kernel's `RowMap`.
void encode_map_of_a(const GemmProblem& problem, const Tiling& tiling,
                     const GemmArguments& arguments, TensorMap& map);

}  // namespace tenfuse::cuda
