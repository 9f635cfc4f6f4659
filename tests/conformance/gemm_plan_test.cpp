#include "conformance/gemms.hpp"

namespace tenfuse::test {
namespace {

GemmDescriptor describe(Sizes sizes, const TensorOptions& on, LayoutSku layout,
                        EpilogueKind epilogue = {}) {
  return {.m = sizes.m,
          .n = sizes.n,
          .k = sizes.k,
          .dtype = on.dtype.value_or(DType::Float32),
          .layout = layout,
          .epilogue = epilogue,
          .device = on.device};
}

CONFORMANCE_SUITE(PlanLayout, cases(floats(), kLayoutSkus));

TEST_P(PlanLayout, RunsManyTimesAndWithAPackedWeight) {
  const auto layout = variant<LayoutSku>();
  for (const Sizes sizes : {kOdd, kAligned, Sizes{1, 136, 1032}}) {
    GemmPlan plan(describe(sizes, on(), layout));
    EXPECT_EQ(plan.sku().layout, layout);
    const auto next_a = [&] { return normal({sizes.m, sizes.k}, {.layout = layout_of_a(layout)}); };
    const Tensor b = normal({sizes.k, sizes.n}, {.layout = layout_of_b(layout)});
    const Array weight = host(b);
    for (const Tensor& a : {next_a(), next_a()}) {
      Tensor y;
      EXPECT_EQ(launches([&] { y = plan.run(a, b); }), 1);
      EXPECT_TRUE(matches(y, matmul(host(a), weight))) << sizes;
    }
    plan.pack_weight(b);
    assign(b, 0);
    const Tensor a = next_a();
    EXPECT_TRUE(matches(plan.run(a), matmul(host(a), weight))) << sizes;
  }
}

CONFORMANCE_SUITE(Plan, cases({DType::Float32, DType::BFloat16}));

TEST_P(Plan, AppliesEachBuiltInEpilogue) {
  const auto [m, n, k] = kAligned;
  const Tensor x = normal({m, k});
  const Tensor w = weight({n, k});
  const Tensor bias = normal({n});
  for (const auto kind : {EpilogueKind::Bias, EpilogueKind::BiasRelu, EpilogueKind::BiasGelu}) {
    const GemmPlan plan(describe(kAligned, on(), LayoutSku::Rcr, kind));
    const GemmSku sku = plan.sku();
    EXPECT_EQ(sku.epilogue, kind);
    EXPECT_TRUE(matches(plan.run(x, matrix_transpose(w), {bias}),
                        linear(host(x), host(w), host(bias), sku.epilogue.activation())));
  }
}

TEST_P(Plan, SaysWhatItChose) {
  const GemmSku sku = GemmPlan(describe(kAligned, on(), LayoutSku::Rcr)).sku();
  EXPECT_EQ(sku.arch.has_value(), device().type() == DeviceType::Cuda);
  EXPECT_NE(sku.target, "");
  EXPECT_NE(sku.reason, "");
  EXPECT_GT(sku.tile.m * sku.tile.n * sku.tile.k, 0);
}

TEST_P(Plan, TakesBatchesAndACustomEpilogue) {
  GemmDescriptor descriptor = describe({40, 72, 24}, on(), LayoutSku::Rrr);
  descriptor.batch = 3;
  descriptor.custom =
      Epilogue([](const Expr& acc, const Expr& scale) { return tanh(acc) * scale; });
  descriptor.operands = {{{72}, dtype()}};
  GemmPlan plan(descriptor);
  EXPECT_EQ(plan.sku().epilogue, EpilogueKind::Custom);
  const Tensor a = weight({3, 40, 24});
  const Tensor b = normal({3, 24, 72});
  const Tensor scale = normal({72});
  const Array expected = tanh(matmul(host(a), host(b))) * host(scale);
  EXPECT_TRUE(matches(plan.run(a, b, {scale}), expected));
  plan.pack_weight(b);
  EXPECT_TRUE(matches(plan.run(a, {}, {scale}), expected));
}

TEST_P(Plan, CopiesOperandsOfAnotherLayoutOrAlignment) {
  const auto [m, n, k] = kAligned;
  const Tensor a = normal({m, k}, {.layout = Layout::Offset});
  const Tensor b = normal({k, n});
  EXPECT_TRUE(matches(GemmPlan(describe(kAligned, on(), LayoutSku::Rcr)).run(a, b),
                      matmul(host(a), host(b))));
}

TEST_P(Plan, TakesEmptyProblems) {
  GemmPlan plan(describe({2, 2, 0}, on(), LayoutSku::Rcr, EpilogueKind::BiasRelu));
  plan.pack_weight(empty({0, 2}, on()));
  EXPECT_TRUE(has_values(plan.run(empty({2, 0}, on()), {}, {tensor({-1, 3})}), {0, 3, 0, 3}));
  EXPECT_EQ(GemmPlan(describe({0, 2, 3}, on(), LayoutSku::Rrr))
                .run(normal({0, 3}), normal({3, 2}))
                .shape(),
            (Shape{0, 2}));
}

TEST_P(Plan, RunsOnRawPointers) {
  if (!device().is_cpu() && device().type() != DeviceType::Cuda) {
    GTEST_SKIP() << "this device's memory has no addresses";
  }
  const auto [m, n, k] = kAligned;
  const Tensors in = {weight({m, k}), normal({k, n}), normal({n}), normal({m, n})};
  const GemmPlan plan(describe(kAligned, on(), LayoutSku::Rrr, EpilogueKind::BiasResidual));
  const Array expected = matmul(host(in[0]), host(in[1])) + host(in[2]) + host(in[3]);
  GemmPointers pointers = {
      .a = in[0].data(), .b = in[1].data(), .operands = {in[2].data(), in[3].data()}};
  for (const Tensor& out : {normal({m, n}), in[3]}) {
    pointers.out = out.data();
    plan.run(pointers);
    EXPECT_TRUE(matches(out, expected));
  }
  pointers.out = in[1].data();
  EXPECT_FAILS(InvalidArgument, plan.run(pointers), "overlaps");
}

CONFORMANCE_SUITE(NarrowPlan, cases({DType::Int8, DType::Float8E4M3FN}));

TEST_P(NarrowPlan, PacksItsWeight) {
  GemmPlan plan(describe({48, 144, 528}, on(), LayoutSku::Rcr));
  const Tensor a = normal({48, 528});
  const Tensor b = normal({528, 144}, {.layout = Layout::Transposed});
  plan.pack_weight(b);
  EXPECT_TRUE(matches(plan.run(a), matmul(host(a), host(b))));
}

}  // namespace
}  // namespace tenfuse::test
