// Attention's public calls, on inputs whose answers can be worked out by hand.

#include "tenfuse/ops/attention.hpp"

#include <cmath>

#include "support/assertions.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

/// All scores are 0, and value j is j.
class Attention : public testing::Test {
 protected:
  const Tensor blank = zeros({1, 1, 12, 1});
  const Tensor value = reshape(arange(0, 12).astype(DType::Float32), {1, 1, 12, 1});

  static float row(const Tensor& x, int64_t i) { return select(x, 2, i).item<float>(); }
};

Expr window(const Expr& /*batch*/, const Expr& /*head*/, const Expr& q, const Expr& k) {
  return (q >= k) & (q - k < 4);
}

TEST_F(Attention, AWindowAveragesItsValues) {
  const BlockMask blocks = create_block_mask(window, {}, {}, 12, 12);
  const auto [output, lse] = fused_attention_with_lse(blank, blank, value, {}, blocks);
  EXPECT_FLOAT_EQ(row(output, 9), 7.5F);
  EXPECT_FLOAT_EQ(row(lse, 9), std::log(4.F));
}

TEST_F(Attention, OnlyTheFilledKeysAreRead) {
  const FusedAttentionOptions ranges = {.kv_start = full({1}, 2), .kv_length = full({1}, 3)};
  EXPECT_FLOAT_EQ(row(fused_attention(blank, blank, value, {}, {}, ranges), 0), 3);
}

TEST_F(Attention, ACapturedTensorHasAGradientAndItsIndicesAreChecked) {
  Tensor bias = zeros({12}, {.requires_grad = true});
  const ScoreMod biased = [&](const Expr& score, const Expr&, const Expr&, const Expr&,
                              const Expr& k) { return score + at(bias, {k}); };
  select(fused_attention(blank, blank, value, biased, window), 2, 9).backward();
  EXPECT_FLOAT_EQ(select(bias.grad(), 0, 9).item<float>(), (9 - 7.5F) / 4);
  bias = zeros({11});
  EXPECT_FAILS(IndexOutOfRange, fused_attention(blank, blank, value, biased), "fused_attention: ");
}

}  // namespace
}  // namespace tenfuse::test
