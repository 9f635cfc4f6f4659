#include "cuda/gemm/factor_copy.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/gemm/problem.hpp"
#include "cuda/rows/lines.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cuda {

std::string factor_copy_source(int64_t element_bytes) {
  return concat("constexpr int kBytes = ", element_bytes, ";\n#include \"gemm/copy.cuh\"\n");
}

FactorCopier::FactorCopier(Context& context, DType dtype)
    : context_(&context), function_(context.kernel({"gemm_copy", {itemsize(dtype)}}, [&] {
        return factor_copy_source(itemsize(dtype));
      })) {}

std::shared_ptr<Storage> FactorCopier::copy(View& factor, int64_t axis) const {
  const int64_t bytes = itemsize(factor.dtype);
  const int64_t length = factor.shape[axis];
  arguments::FactorCopyArguments copy{};
  copy.source = reinterpret_cast<const char*>(factor.data());
  copy.step = factor.strides[axis] * bytes;
  copy.length = length;
  copy.pitch = copied_pitch(length * bytes);
  copy.pieces_in_line = make_divisor(ceil_div(length * bytes, 16));
  copy.lines = 1;
  factor.strides[axis] = 1;
  for (int64_t other = -1; other >= -factor.shape.size(); --other) {
    const bool is_broadcast_batch = other < -2 && factor.strides[other] == 0;
    if (other == axis || is_broadcast_batch) continue;
    copy.sizes[copy.axes] = make_divisor(factor.shape[other]);
    copy.strides[copy.axes++] = factor.strides[other] * bytes;
    factor.strides[other] = copy.lines * copy.pitch / bytes;
    copy.lines *= factor.shape[other];
  }

  std::shared_ptr<Storage> scratch = allocate_storage(context_->device(), copy.lines * copy.pitch);
  factor.storage = scratch.get();
  factor.byte_offset = 0;
  copy.target = reinterpret_cast<char*>(factor.data());
  context_->launch(function_, launch_of(copy.lines * copy.pieces_in_line.value), copy);
  return scratch;
}

}  // namespace tenfuse::cuda
