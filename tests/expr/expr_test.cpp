#include <cmath>
#include <set>
#include <tuple>

#include "support/formula.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

constexpr std::array kPoints = {-20.0, -3.0, -0.5, 0.0, 1e-9, 0.5, 2.0, 30.0, kNaN};

bool is_close(double a, double b) {
  return a == b || (std::isnan(a) && std::isnan(b)) || std::abs(a - b) <= 1e-12 * std::abs(b);
}

TEST(OpTable, EvalMatchesTheFormulas) {
  for (const double a : kPoints) {
    for (const UnaryOp op : all<UnaryOp>()) {
      if (reference::is_bitwise(op) && std::isnan(a)) continue;
      EXPECT_PRED2(is_close, eval(op, a), reference::formula(op, a)) << name(op) << " of " << a;
    }
    for (const double b : kPoints) {
      for (const BinaryOp op : all<BinaryOp>()) {
        if (reference::is_bitwise(op) && (a != std::trunc(a) || b != std::trunc(b))) continue;
        if (op == BinaryOp::LogAddExp && std::abs(std::max(a, b)) < 1e-6) continue;  // It cancels.
        EXPECT_PRED2(is_close, eval(op, a, b), reference::formula(op, a, b)) << name(op);
      }
    }
  }
}

TEST(OpTable, ActivationsHavePyTorchsValues) {
  EXPECT_PRED2(is_close, eval(UnaryOp::Gelu, 1), 0.8413447460685429);
  EXPECT_PRED2(is_close, eval(UnaryOp::GeluTanh, 1), 0.8411919906082768);
  EXPECT_PRED2(is_close, eval(UnaryOp::Silu, 1), 0.7310585786300049);
}

TEST(OpTable, ReductionsHaveAnIdentityAndKeepNan) {
  for (const ReduceOp op : all<ReduceOp>()) {
    EXPECT_EQ(combine(op, identity(op), -7.5), -7.5);
    EXPECT_TRUE(std::isnan(combine(op, kNaN, 1)) && std::isnan(combine(op, 1, kNaN)));
  }
  EXPECT_EQ(combine(ReduceOp::Sum, 2, 3), 5);
  EXPECT_EQ(combine(ReduceOp::Max, 2, 3), 3);
  EXPECT_EQ(combine(ReduceOp::Min, 2, 3), 2);
  EXPECT_EQ(combine(ReduceOp::Prod, 2, 3), 6);
}

TEST(OpTable, ListsEveryOpUnderItsOwnName) {
  std::set<std::string_view> names;
  for (const UnaryOp op : all<UnaryOp>()) names.insert(name(op));
  for (const BinaryOp op : all<BinaryOp>()) names.insert(name(op));
  EXPECT_EQ(names.size(), all<UnaryOp>().size() + all<BinaryOp>().size());
  EXPECT_EQ(all<UnaryOp>().back(), UnaryOp::BitwiseInvert);
  EXPECT_EQ(all<BinaryOp>().back(), BinaryOp::BitwiseRightShift);
  for (const Activation each : all<Activation>()) EXPECT_EQ(parse_activation(name(each)), each);
  EXPECT_FAILS(InvalidArgument, parse_activation("swish"), "swish", "silu");
}

// The known answers of Random123's threefry2x32 with 20 rounds.
TEST(RandomBits, AreThreefry) {
  EXPECT_EQ(random_bits(0, 0), 0x6b200159'99ba4efe);
  EXPECT_EQ(random_bits(UINT64_MAX, UINT64_MAX), 0x1cb996fc'bb002be7);
  EXPECT_EQ(random_bits(0x03707344'13198a2e, 0x85a308d3'243f6a88), 0xc4923a9c'483df7a0);
}

Tensor one(DType dtype, const Shape& shape = {1}) { return ones(shape, {dtype}); }

TEST(Promotion, ANumberDecidesOnlyIfItIsOfAHigherKind) {
  using enum DType;
  EXPECT_EQ((one(Float16) * 2.5).dtype(), Float16);
  EXPECT_EQ((one(Int8) + 1).dtype(), Int8);
  EXPECT_EQ((one(Int64) + 0.5).dtype(), Float32);
  EXPECT_EQ((one(Bool) + 1).dtype(), Int64);
  EXPECT_EQ((one(Bool) * true).dtype(), Bool);
  EXPECT_EQ((one(Int32) / 2).dtype(), Float32);
  EXPECT_EQ(where(one(Bool), 1, 0).dtype(), Int64);
  EXPECT_EQ(where(one(Bool), 1, 0.5).dtype(), Float32);
  EXPECT_EQ(clip(one(Int32), 0, 0.5).dtype(), Float32);
}

TEST(Promotion, ATensorOfNoAxesDecidesOnlyIfItIsOfAHigherKind) {
  using enum DType;
  EXPECT_EQ((one(Float16) * one(Float64, {})).dtype(), Float16);
  EXPECT_EQ((one(Int32) * one(Int64, {})).dtype(), Int32);
  EXPECT_EQ((one(Int32) * one(Float64, {})).dtype(), Float64);
  EXPECT_EQ((one(Float16, {}) * one(Float64, {})).dtype(), Float64);
  EXPECT_EQ((one(Float16, {}) * 2.5).dtype(), Float16);
}

TEST(Promotion, ANumberKeepsThePrecisionOfTheTensorBesideIt) {
  EXPECT_TRUE(has_values(one(DType::Float64) * 0.1, {0.1}));
  EXPECT_TRUE(has_values(
      fused_map([](const Expr& x, const Expr& s) { return x * (s / 3); }, one(DType::Float64), 0.1),
      {0.1 / 3}));
  EXPECT_TRUE(has_values(full({1}, 0x1p-10, {DType::Float16}) * 0x1p20, {1024}));
  EXPECT_TRUE(has_values(full({1}, 0.1, {DType::BFloat16}) == 0.1, {1}));
}

TEST(Promotion, IntegersCompareWithNumbersOutsideTheirRange) {
  EXPECT_TRUE(has_values(one(DType::UInt8) > -1, {1}));
  EXPECT_TRUE(has_values(one(DType::Int8) < 1000, {1}));
  EXPECT_FAILS(InvalidArgument, one(DType::Int32) < (int64_t{1} << 32), "less: ", "int64");
}

TEST(Promotion, BoolsCannotBeNegatedOrSubtracted) {
  EXPECT_FAILS(DTypeMismatch, -one(DType::Bool), "negative: ", "bool");
  EXPECT_FAILS(DTypeMismatch, one(DType::Bool) - one(DType::Bool), "subtract: ", "bool");
}

TEST(Expression, NarrowIntegersWrapAfterEachStepAsTensorsDo) {
  const Tensor x = asarray<int8_t>({100});
  EXPECT_TRUE(has_values(fused_map([](const Expr& v) { return v + v < 0; }, x), {1}));
}

TEST(Expression, AnInnerCastRounds) {
  const auto rounded = [](const Expr& v) {
    return v.astype(DType::BFloat16).astype(DType::Float32);
  };
  EXPECT_TRUE(has_values(fused_map(rounded, asarray({257.F})), {256}));
  const auto truncated = [](const Expr& v) { return v - v.astype(DType::Int32); };
  EXPECT_TRUE(has_values(fused_map(truncated, asarray({-2.75F})), {-0.75}));
}

TEST(Expression, SimplifyingKeepsNanAndInfinity) {
  const Tensor x = asarray({kNaN, kInf, 1.0});
  EXPECT_TRUE(has_values(fused_map([](const Expr& v) { return v * 0; }, x), {kNaN, kNaN, 0}));
  EXPECT_TRUE(has_values(fused_map([](const Expr& v, const Expr& w) { return v - w; }, x, x),
                         {kNaN, kNaN, 0}));
  EXPECT_TRUE(has_values(pow(x, 0), {1, 1, 1}));
}

TEST(Expression, ClipHasPyTorchsEdgeCases) {
  const Tensor x = asarray({-5.F, 5.F});
  EXPECT_TRUE(has_values(clip(x, 2, 1), {1, 1}));
  EXPECT_TRUE(has_values(clip(x, asarray({kNaN, 0.0}), asarray({1.0, kNaN})), {kNaN, kNaN}));
}

TEST(Expression, EverySmallExponentHasItsValueAndGradient) {
  const Tensor x = asarray({-1.5, 0.5, 2.0});
  for (int exponent = -4; exponent <= 6; ++exponent) {
    EXPECT_TRUE(gradients_match([=](const auto& in) { return pow(in[0], exponent); }, {x}))
        << exponent;
  }
  EXPECT_EQ(pow(one(DType::Int32), 2.0).dtype(), DType::Float32);
}

TEST(Epilogue, MayIgnoreOperandsOrReturnThem) {
  const Tensors in = leaves({asarray({1.0, 2.0}), asarray({3.0, 4.0})});
  const auto [same, again, constant] =
      fused_map([](const Expr& x, const Expr& /*unused*/) { return std::tuple(x, x, Expr(7.0)); },
                in[0], in[1]);
  EXPECT_TRUE(has_values(constant, {7, 7}));
  EXPECT_NE(same.storage(), in[0].storage());
  EXPECT_NE(same.storage(), again.storage());
  sum(same + again * 2).backward();
  EXPECT_TRUE(has_values(in[0].grad(), {3, 3}));
}

TEST(Epilogue, MayIgnoreTheAccumulator) {
  const Tensors in = leaves({ones({2, 3}), ones({3, 2}), asarray({1.F, 2.F})});
  const Tensor y = fused_matmul(
      in[0], in[1], [](const Expr& /*acc*/, const Expr& row) { return row * row; }, in[2]);
  EXPECT_TRUE(has_values(y, {1, 4, 1, 4}));
  sum(y).backward();
  EXPECT_TRUE(has_values(in[2].grad(), {4, 8}));
}

TEST(Epilogue, FixesWhatItCapturesWhileAFunctionStaysFresh) {
  double scale = 2;
  const auto fn = [&](const Expr& x) { return x * scale; };
  const Epilogue traced(fn);
  scale = 3;
  EXPECT_TRUE(has_values(fused_map(traced, ones({1})), {2}));
  EXPECT_TRUE(has_values(fused_map(fn, ones({1})), {3}));
}

TEST(Epilogue, PrintsItsForwardAndDerivedFormulas) {
  const std::string text =
      to_string(Epilogue([](const Expr& acc, const Expr& bias) { return sin(acc + bias); }));
  EXPECT_NE(text.find("sin("), std::string::npos) << text;
  const size_t derived = text.find("cos(");
  ASSERT_NE(derived, std::string::npos) << text;
  EXPECT_EQ(text.rfind("cos("), derived) << "both gradients share one cosine:\n" << text;
}

Expr chain(int operations) {
  Expr x = Expr::operand(0);
  for (int i = 0; i < operations; ++i) x = sin(x);
  return x;
}

TEST(Epilogue, TheLargestOneRunsBothWays) {
  const Formula formula = {
      [](const Tensors& in) { return fused_map(Epilogue(1, {chain(kMaxExprNodes)}), in[0]); },
      [](const Arrays& in) {
        Array x = in[0];
        for (int i = 0; i < kMaxExprNodes; ++i) x = unary(UnaryOp::Sin, x);
        return x;
      }};
  EXPECT_TRUE(gradients_match(formula, {asarray({0.1, -0.5})}));
}

TEST(Epilogue, ManyNumbersFitOrAreRefusedAtOnce) {
  const auto polynomial = [](int degree) {
    Expr y = Expr::operand(0);
    for (int i = 1; i <= degree; ++i) y = y * Expr::operand(0) + 1.0 * i;
    return Epilogue(1, {y});
  };
  EXPECT_TRUE(has_values(fused_map(polynomial(kMaxScalars), ones({1})),
                         {1 + kMaxScalars * (kMaxScalars + 1) / 2.0}));
  EXPECT_FAILS(InvalidArgument, polynomial(kMaxScalars + 1), "64");
}

TEST(Epilogue, PastALimitIsRefusedAtOnce) {
  const Expr x = Expr::operand(0);
  EXPECT_FAILS(InvalidArgument, Epilogue(1, {chain(kMaxExprNodes + 1)}), "256");
  EXPECT_FAILS(InvalidArgument, Epilogue(1, {chain(1'000'000)}), "256");
  EXPECT_FAILS(InvalidArgument, Epilogue(1, {}));
  EXPECT_FAILS(InvalidArgument, Epilogue(1, {x, x, x, x, x}), "4");
  EXPECT_FAILS(InvalidArgument, Epilogue(kMaxFusedOperands + 2, {x}), "8");
  EXPECT_FAILS(InvalidArgument, Epilogue(1, {Expr::operand(1)}));
}

TEST(Epilogue, ASharedSubexpressionCountsOnce) {
  Expr x = Expr::operand(0);
  for (int i = 0; i < 100; ++i) x = x + x;
  EXPECT_TRUE(has_values(fused_map(Epilogue(1, {x}), ones({1})), {0x1p100}));
}

TEST(Epilogue, ChecksItsOperands) {
  const Epilogue add([](const Expr& a, const Expr& b) { return a + b; });
  const Tensor x = ones({2, 2});
  EXPECT_FAILS(InvalidArgument, fused_map(add, x), "fused_map: ");
  EXPECT_FAILS(InvalidArgument, fused_map(add, 1, 2), "fused_map: ");
  EXPECT_FAILS(InvalidArgument, fused_matmul(x, x, add, x, x), "fused_matmul: ");
  EXPECT_FAILS(BroadcastIncompatible, fused_map(add, x, ones({3})), "fused_map: ", "[3]");
  EXPECT_FAILS(BroadcastIncompatible, fused_matmul(x, x, add, ones({3, 2, 2})), "[3, 2, 2]");
  EXPECT_FAILS(InvalidArgument,
               fused_map(Epilogue([](const Expr& a) { return std::pair(a, a); }), x));
}

TEST(Derivative, StaysFiniteWherePyTorchsDoes) {
  const Tensor x = leaves({asarray({-1e4F, -100.F, 0.F, 100.F, 1e4F})})[0];
  const auto slopes = [&](auto fn) { return grad(sum(fused_map(fn, x)), {x})[0]; };
  EXPECT_TRUE(has_values(slopes([](const Expr& v) { return gelu(v) + gelu_tanh(v) + silu(v); }),
                         {0, 0, 1.5, 3, 3}, 1e-6));
  EXPECT_TRUE(has_values(slopes([](const Expr& v) { return tanh(v) + sigmoid(v) + erf(v); }),
                         {0, 0, 2.378379, 0, 0}, 1e-6));
  EXPECT_TRUE(
      has_values(slopes([](const Expr& v) { return pow(relu(v), 2); }), {0, 0, 0, 200, 2e4}));
  EXPECT_TRUE(has_values(slopes([](const Expr& v) { return sqrt(relu(v)); }),
                         {0, 0, 0, 0.05, 0.005}, 1e-6));
}

}  // namespace
}  // namespace tenfuse::test
