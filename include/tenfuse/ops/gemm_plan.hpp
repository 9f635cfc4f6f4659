#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tenfuse/gemm_sku.hpp"
#include "tenfuse/ops/fused.hpp"

namespace tenfuse {

/// The shape and dtype of a custom epilogue's contiguous operand.
struct OperandSpec {
  Shape shape{};
  DType dtype = DType::Float32;
};

/// A GEMM of dense operands: A is [m, k] and B is [k, n], or with a `batch`, [batch, m, k] and
/// [batch, k, n].
struct GemmDescriptor {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  std::optional<int64_t> batch{};
  DType dtype = DType::Float32;
  /// Of the result, a built-in epilogue's bias and its residual. Defaults to that of `matmul`.
  std::optional<DType> out_dtype{};
  LayoutSku layout = LayoutSku::Rrr;
  EpilogueKind epilogue{};
  /// A function of one result, which makes the kind `Custom`, and its operands.
  std::optional<Epilogue> custom{};
  std::vector<OperandSpec> operands{};
  Device device{};
};

/// Addresses on the plan's device, aligned to 16 bytes.
struct GemmPointers {
  const void* a = nullptr;
  /// Not read if the plan has a packed weight.
  const void* b = nullptr;
  /// The bias and then the residual, or a custom epilogue's operands.
  std::vector<const void*> operands{};
  void* out = nullptr;
  /// A CUstream; null is the default stream.
  void* stream = nullptr;
};

/// A GEMM whose kernel is selected once and run many times. Its results are not differentiable.
class TENFUSE_API GemmPlan {
 public:
  /// Throws InvalidArgument if a pinned architecture cannot serve the problem on this device.
  explicit GemmPlan(GemmDescriptor descriptor, GemmPreference preference = {});

  const GemmDescriptor& descriptor() const;
  GemmSku sku() const;

  /// Takes a copy of B, in the form that the kernel reads fastest. Later runs use it.
  void pack_weight(const Tensor& b);

  /// `a` and `b` have the described shapes; another layout or alignment costs a copy. `b` is
  /// undefined after `pack_weight`. `operands` are as in `GemmPointers`.
  Tensor run(const Tensor& a, const Tensor& b = {}, std::span<const Tensor> operands = {}) const;
  Tensor run(const Tensor& a, const Tensor& b, std::initializer_list<Tensor> operands) const {
    return run(a, b, std::span(operands.begin(), operands.size()));
  }
  /// Runs on the caller's memory and stream, on the CPU or on CUDA.
  void run(const GemmPointers& pointers) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace tenfuse
