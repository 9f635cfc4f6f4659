#include "tenfuse/nn/transformer.hpp"

#include <cmath>

#include "support/assertions.hpp"
#include "tenfuse/nn/losses.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

TEST(TransformerLayers, NormsStartAsPlainNormalisation) {
  const nn::LayerNorm layer({2}, {.eps = 0});
  EXPECT_TRUE(has_values(layer(asarray({3.F, 7.F})), {-1, 1}, 1e-6));
  EXPECT_TRUE(layer.state_dict().contains("weight") && layer.state_dict().contains("bias"));
  EXPECT_EQ(nn::LayerNorm({2}, {.bias = false}).parameters().size(), 1);
  EXPECT_TRUE(nn::RMSNorm({2}, {.elementwise_affine = false}).parameters().empty());
  const Tensor halves = asarray({1.F, 7.F}, {.dtype = DType::Float16});
  EXPECT_TRUE(has_values(nn::RMSNorm({2})(halves), {0.2, 1.4}, 1e-3));
}

TEST(TransformerLayers, ThePaddingRowIsZeroAndStaysSo) {
  const nn::Embedding table(3, 2, {.padding_idx = -1});
  const Tensor rows = table(asarray({2, 0, 0}));
  EXPECT_TRUE(has_values(select(rows, 0, 0), {0, 0}));
  sum(rows).backward();
  EXPECT_TRUE(has_values(table.weight().grad(), {2, 2, 0, 0, 0, 0}));
  EXPECT_FALSE(nn::Embedding::from_pretrained(ones({3, 2})).weight().requires_grad());
  EXPECT_FAILS(InvalidArgument, nn::Embedding(3, 2, {.padding_idx = 3}), "Embedding: padding_idx");
}

TEST(TransformerLayers, DropoutFollowsTheMode) {
  const nn::Dropout layer(1);
  EXPECT_TRUE(has_values(layer(ones({2})), {0, 0}));
  layer.eval();
  EXPECT_TRUE(has_values(layer(ones({2})), {1, 1}));
  EXPECT_FAILS(InvalidArgument, nn::Dropout(-0.5), "Dropout: p");
}

TEST(TransformerLayers, LossesKeepTheirOptionsAndWeights) {
  EXPECT_EQ(nn::MSELoss(Reduction::Sum)(asarray({1.F, 3.F}), zeros({2})).item(), 10);
  const nn::CrossEntropyLoss entropy({.reduction = Reduction::Sum, .weight = asarray({1.F, 3.F})});
  EXPECT_NEAR(entropy(zeros({2, 2}), asarray({1, -100})).item(), 3 * std::log(2), 1e-6);
  const nn::BCEWithLogitsLoss binary({.pos_weight = full({1}, 5.0)});
  binary.to(DType::Float64);
  EXPECT_EQ(binary.state_dict().at("pos_weight").dtype(), DType::Float64);
  EXPECT_NEAR(binary(zeros({1}), ones({1})).item(), 5 * std::log(2), 1e-6);
}

}  // namespace
}  // namespace tenfuse::test
