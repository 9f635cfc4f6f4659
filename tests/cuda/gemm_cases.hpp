#pragma once

// GEMMs as the CUDA backend sees them, with their answers in float64.

#include <functional>
#include <string>
#include <vector>

#include "cuda/gemm/problem.hpp"
#include "cuda/runtime/hardware.hpp"
#include "support/assertions.hpp"

namespace tenfuse::test {

extern const cuda::Hardware kA100, kL4, kRtx4090, kH100, kRtx5090;

enum class EpilogueCase : uint8_t {
  Bare,
  /// A bias and GELU, keeping the pre-activation.
  Layer,
  /// Times a matrix's slope, and that summed over rows.
  Gradient,
  /// Two matrices in and three out.
  Gate,
  /// A column, a transposed matrix, bytes and positions in; bytes, float32 and a transpose out.
  Mixed,
  /// A row, a column and SiLU, into one output.
  Inference,
  /// A row in; a matrix, each row's sum and log-sum-exp, and each column's largest out.
  Statistics,
};

struct GemmCase {
  DType dtype = DType::BFloat16;
  LayoutSku layout = LayoutSku::Rcr;
  EpilogueCase epilogue = EpilogueCase::Bare;
  int64_t m = 16;
  int64_t n = 16;
  int64_t k = 16;
  /// B is shared along the first of these axes.
  Shape batch{};
  /// Whether A and B hold multiples of 1/4, whose sums every kernel gets exactly.
  bool exact = true;
  /// Of A and B, before `layout` transposes them.
  Layout strides = Layout::Dense;
};

std::ostream& operator<<(std::ostream& stream, const GemmCase& gemm);

/// The problem of a case of any size, without its memory. The sizes count as multiples of 16.
cuda::GemmProblem problem_of(const GemmCase& gemm);

/// A case's tensors.
class GemmInstance {
 public:
  GemmInstance(const GemmCase& gemm, Device device);

  GemmDesc desc() const;
  const std::vector<Tensor>& outputs() const { return outputs_; }
  /// Fills the outputs with a value that no case gives.
  void poison_outputs();
  AssertionResult outputs_are_right();

 private:
  GemmCase case_;
  Tensor a_, b_;
  std::vector<Tensor> operands_, outputs_;
  std::vector<View> input_views_, output_views_;
  std::optional<Program> program_;
  std::vector<Array> expected_;
};

/// A spill, or an array in local memory, slows a main loop by more than any tuning wins back. So
/// does ptxas when it finds that it must wait for each `wgmma` in turn.
void expect_compiles_cleanly(const std::string& source, const cuda::Hardware& gpu);

/// Calls `body(0)` to `body(count - 1)` on all the processors, because compiling takes long.
void in_parallel(size_t count, const std::function<void(size_t)>& body);

}  // namespace tenfuse::test
