#include "io/files.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

using Gguf = Files;

TEST_F(Gguf, KeepsTheTypesOfItsMetadata) {
  const GgufArray sizes = {GgufType::Int16, {int16_t{-3}, int16_t{4}}};
  save_gguf(path, {{"z", ones({2})}, {"a", zeros({1})}},
            {{"name", "tiny"}, {"eps", 1e-5f}, {"sizes", sizes}});
  const GgufContents contents = load_gguf(path);
  EXPECT_EQ(contents.tensors.at(0).first, "z");
  EXPECT_EQ(std::get<float>(contents.metadata.at("eps")), 1e-5f);
  EXPECT_EQ(std::get<int16_t>(std::get<GgufArray>(contents.metadata.at("sizes")).items.at(0)), -3);
  EXPECT_EQ(load_metadata(path), (Metadata{{"name", "tiny"}}));
  EXPECT_FAILS(InvalidArgument, save_gguf(path, {}, {{"k", GgufArray{GgufType::Bool, {1}}}}),
               "key \"k\"", "its type");
}

TEST_F(Gguf, AFrozenLayerTakesItsQuantizedWeightAndAnAdapterTrainsOverIt) {
  const QuantizedTensor weight = quantize(randn({8, 64}), QuantFormat::Q4_0);
  save(path + ".gguf", {{"weight", weight}});
  const nn::Linear frozen(64, 8, {.bias = false}), trained(64, 8, {.bias = false});
  frozen.set_requires_grad(false);
  for (const nn::Linear& layer : {frozen, trained}) layer.load_state_dict(load(path + ".gguf"));
  EXPECT_TRUE(same_bits(QuantizedTensor(frozen.weight()).blocks(), weight.blocks()));
  EXPECT_TRUE(same_bits(trained.weight(), weight.dequantize()));
  EXPECT_FAILS(DTypeMismatch, frozen.load_state_dict(trained.state_dict()), "\"weight\"");

  const nn::LoRALinear adapted(frozen, 2);
  const Tensor x = randn({3, 64});
  sum(adapted(x)).backward();
  EXPECT_TRUE(adapted.parameters().back().grad().defined());
  EXPECT_TRUE(has_values(adapted.merge()(x), trained(x).to_vector(), 1e-4));
}

}  // namespace
}  // namespace tenfuse::test
