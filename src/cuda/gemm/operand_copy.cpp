#include "cuda/gemm/operand_copy.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/gemm/problem.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cuda {

std::string operand_copy_source(int64_t element_bytes) {
  return concat("constexpr int kBytes = ", element_bytes, ";\n#include \"gemm/copy.cuh\"\n");
}

OperandCopier::OperandCopier(Context& context, DType dtype)
    : context_(&context), function_(context.kernel({"gemm_copy", {itemsize(dtype)}}, [&] {
        return operand_copy_source(itemsize(dtype));
      })) {}

std::shared_ptr<Storage> OperandCopier::copy(View& operand, int64_t axis) const {
  arguments::OperandCopies copies{};
  std::shared_ptr<Storage> scratch = plan(operand, axis, copies.each[0]);
  launch(copies);
  return scratch;
}

std::array<std::shared_ptr<Storage>, 2> OperandCopier::copy(View& a, int64_t a_axis, View& b,
                                                            int64_t b_axis) const {
  arguments::OperandCopies copies{};
  std::array scratch = {plan(a, a_axis, copies.each[0]), plan(b, b_axis, copies.each[1])};
  launch(copies);
  return scratch;
}

void OperandCopier::launch(arguments::OperandCopies& copies) const {
  const auto pieces = [&](int i) {
    return copies.each[i].lines * copies.each[i].pieces_in_line.value;
  };
  copies.blocks_of_first = ceil_div(pieces(0), arguments::kThreads);
  context_->launch(function_, launch_of(copies.blocks_of_first * arguments::kThreads + pieces(1)),
                   copies);
}

std::shared_ptr<Storage> OperandCopier::plan(View& operand, int64_t axis,
                                             arguments::OperandCopyArguments& copy) const {
  const int64_t bytes = itemsize(operand.dtype);
  const int64_t length = operand.shape[axis];
  copy.source = reinterpret_cast<const char*>(operand.data());
  copy.step = operand.strides[axis] * bytes;
  copy.length = length;
  copy.pitch = copied_pitch(length * bytes);
  copy.pieces_in_line = make_divisor(ceil_div(length * bytes, 16));
  copy.lines = 1;
  operand.strides[axis] = 1;
  for (int64_t other = -1; other >= -operand.shape.size(); --other) {
    const bool is_broadcast_batch = other < -2 && operand.strides[other] == 0;
    if (other == axis || is_broadcast_batch) continue;
    copy.sizes[copy.axes] = make_divisor(operand.shape[other]);
    copy.strides[copy.axes++] = operand.strides[other] * bytes;
    operand.strides[other] = copy.lines * copy.pitch / bytes;
    copy.lines *= operand.shape[other];
  }

  std::shared_ptr<Storage> scratch = allocate_storage(context_->device(), copy.lines * copy.pitch);
  operand.storage = scratch.get();
  operand.byte_offset = 0;
  copy.target = reinterpret_cast<char*>(operand.data());
  return scratch;
}

}  // namespace tenfuse::cuda
