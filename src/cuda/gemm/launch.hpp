#pragma once

#include <optional>

#include "cuda/gemm/arguments.hpp"
#include "cuda/gemm/operand_copy.hpp"
#include "cuda/gemm/source.hpp"
#include "cuda/runtime/codegen.hpp"
#include "cuda/runtime/context.hpp"

namespace tenfuse::cuda {

/// The loaded kernels of one problem in one configuration.
class GemmLauncher {
 public:
  /// Compiles what has not been compiled yet.
  GemmLauncher(Context& context, const Program& program, const GemmProblem& problem,
               const GemmConfig& config);

  /// `desc` has the problem's sizes, and views that are at least as regular. The batch strides
  /// of an operand of patches count whole patches of `windows`.
  void launch(const GemmDesc& desc, const Windows& windows = {}) const;
  /// The same for operands that need no copy. A quantized B is given as its bytes.
  void multiply(const GemmDesc& desc, const void* group_ends = nullptr, const Windows& windows = {},
                const GemmDesc* first_of_pair = nullptr) const;

 private:
  struct Step {
    GemmSource source;
    Function function;
    Launch launch;
  };

  Step load(const GemmSource& source) const;
  void run(const Step& step, const GemmArguments& arguments, const PackedScalars& scalars,
           const Windows& windows) const;
  void run_with_epilogue(const Step& step, GemmArguments& arguments, const GemmDesc& desc,
                         const Windows& windows) const;
  void run_split(const Step& reduce, const GemmDesc& desc, const Windows& windows) const;

  Context* context_;
  GemmConfig config_;
  Step gemm_;
  std::optional<Step> reduce_;
  std::optional<OperandCopier> copier_;
};

}  // namespace tenfuse::cuda
