#pragma once

// A copy of A or B whose lines are aligned, for a GEMM that gains more than the copy costs.

#include <array>
#include <memory>
#include <string>

#include "cuda/rows/lines.hpp"
#include "tenfuse/descriptors.hpp"

namespace tenfuse::cuda {

std::string operand_copy_source(int64_t element_bytes);

/// The loaded kernel that copies operands of one dtype.
class OperandCopier {
 public:
  OperandCopier(Context& context, DType dtype);

  /// Copies `operand` to scratch memory, and points it there. Its lines run along `axis`, -1 or -2,
  /// and lie `copied_pitch` apart. A broadcast batch axis stays one.
  [[nodiscard]] std::shared_ptr<Storage> copy(View& operand, int64_t axis) const;
  /// The same for two, in one launch.
  [[nodiscard]] std::array<std::shared_ptr<Storage>, 2> copy(View& a, int64_t a_axis, View& b,
                                                             int64_t b_axis) const;

 private:
  std::shared_ptr<Storage> plan(View& operand, int64_t axis,
                                arguments::OperandCopyArguments& copy) const;
  void launch(arguments::OperandCopies& copies) const;

  Context* context_;
  Function function_;
};

}  // namespace tenfuse::cuda
