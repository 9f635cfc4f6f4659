#include "cpu/quantized/gemm.hpp"

#include "cpu/gemm/gemm.hpp"
#include "cpu/quantized/dots.hpp"
#include "cpu/quantized/matrix.hpp"

namespace tenfuse::cpu {
namespace {

class BlockLoader final : public Loader {
 public:
  explicit BlockLoader(const View& b)
      : Loader(true, b.strides[-2] == 1 && b.shape[-2] > 1,
               block_size(b.storage->blocks()->format)),
        b_(b) {}

  void load(int64_t plane, const Region& region, const Matrix& target) const override {
    const Planes planes = {b_.shape.size() - 2, b_.shape.size() - 1};
    dequantize_block(BlockMatrix::of(b_, planes, plane).at(region.row, region.column), target,
                     region.extent);
  }

 private:
  const View& b_;
};

}  // namespace

void quantized_gemm(const GemmDesc& desc) {
  if (takes_block_dots(desc)) return multiply_by_block_dots(desc);
  gemm(desc, BlockLoader(desc.b));
}

}  // namespace tenfuse::cpu
