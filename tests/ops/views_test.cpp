#include "support/formula.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

Tensor counting(const Shape& shape) {
  return reshape(arange(0, shape.numel(), 1, {DType::Float64}), shape);
}

TEST(Views, ShareMemoryAndLaunchNothing) {
  const Tensor x = counting({2, 3, 4});
  Tensors views;
  EXPECT_EQ(launches([&] {
              views = {reshape(x, {-1, 4}),
                       permute_dims(x, {2, 0, 1}),
                       transpose(x, 0, -1),
                       slice(x, 1, 1, {}),
                       select(x, 2, -1),
                       expand_dims(x, -1),
                       contiguous(x),
                       broadcast_to(x, {5, 2, 3, 4}),
                       x.astype(x.dtype()),
                       matrix_transpose(x),
                       squeeze(expand_dims(x, 1), 1),
                       x.to("cpu")};
            }),
            0);
  for (const Tensor& view : views) EXPECT_EQ(view.storage(), x.storage());
  EXPECT_NE(clone(x).storage(), x.storage());
}

TEST(Views, MoveAxes) {
  EXPECT_TRUE(equals(matrix_transpose(counting({2, 3})), Array({3, 2}, {0, 3, 1, 4, 2, 5})));
  const Tensor x = counting({2, 3, 4});
  EXPECT_TRUE(equals(permute_dims(x, {-1, 0, 1}), permute_dims(host(x), {2, 0, 1})));
  EXPECT_TRUE(equals(transpose(x, 0, -1), permute_dims(host(x), {2, 1, 0})));
  EXPECT_EQ(expand_dims(x, -1).shape(), (Shape{2, 3, 4, 1}));
  EXPECT_EQ(expand_dims(x, -4).shape(), (Shape{1, 2, 3, 4}));
  EXPECT_TRUE(equals(select(select(x, 1, -1), 0, 1), Array({4}, {20, 21, 22, 23})));
}

TEST(Slice, FollowsPython) {
  const Tensor x = counting({5});
  EXPECT_TRUE(has_values(slice(x, 0, 1, -1), {1, 2, 3}));
  EXPECT_TRUE(has_values(slice(x, 0, -100, 100, 2), {0, 2, 4}));
  EXPECT_TRUE(has_values(slice(x, 0, {}, {}, -2), {4, 2, 0}));
  EXPECT_TRUE(has_values(slice(x, 0, 3, -100, -1), {3, 2, 1, 0}));
  EXPECT_TRUE(has_values(slice(x, 0, 100, 2, -1), {4, 3}));
  EXPECT_TRUE(has_values(slice(x, 0, 4, 1), {}));
  EXPECT_TRUE(has_values(slice(x, 0, -100, {}, -1), {}));
  EXPECT_TRUE(has_values(slice(counting({0}), 0, {}, {}, -1), {}));
}

TEST(Slice, TakesTheLargestBoundsAndSteps) {
  const Tensor x = counting({3, 2});
  EXPECT_TRUE(has_values(slice(x, 0, INT64_MIN, INT64_MAX, INT64_MAX), {0, 1}));
  EXPECT_TRUE(has_values(slice(x, 0, INT64_MAX, INT64_MIN, INT64_MIN), {4, 5}));
}

TEST(Reshape, KeepsRowMajorOrderInEveryLayout) {
  const Shape shapes[] = {{24},         {4, 6}, {2, 12}, {6, 2, 2}, {1, 2, 1, 3, 4, 1},
                          {2, 3, 2, 2}, {3, 8}};
  for (const Layout layout : kLayouts) {
    for (const Pitch pitch : {Pitch::Tight, Pitch::Odd}) {
      for (const Shape& from : shapes) {
        const Tensor x = Inputs().normal(from, {.layout = layout, .pitch = pitch});
        for (const Shape& to : shapes) {
          ASSERT_TRUE(equals(reshape(x, to), reshape(host(x), to))) << x.strides() << " to " << to;
        }
      }
    }
  }
}

TEST(Reshape, CopiesOnlyWhenNoStridesGiveTheView) {
  const Tensor x = matrix_transpose(counting({4, 6}));
  EXPECT_EQ(reshape(x, {2, 3, 2, 2}).storage(), x.storage());
  EXPECT_NE(reshape(x, {24}).storage(), x.storage());
  EXPECT_EQ(reshape(counting({1, 1}), {}).shape(), Shape());
  EXPECT_EQ(reshape(counting({0, 4}), {-1, 2}).shape(), (Shape{0, 2}));
}

TEST(Views, HaveGradientsOfTheFirstAndSecondOrder) {
  const Tensors in = {Inputs(DType::Float64).normal({3, 1, 4})};
  const Formula moving = [](const auto& x) {
    return reshape(permute_dims(broadcast_to(x[0], Shape{2, 3, 2, 4}), Shape{3, 0, 1, 2}),
                   Shape{6, 8});
  };
  const Formula picking = {
      [](const Tensors& x) { return select(slice(squeeze(x[0], 1), 1, 3, 0, -2), 0, -2); },
      [](const Arrays& x) {
        return index_select(reshape(x[0], {12}), 0, Array({2}, {7, 5}));
      }};
  for (const Formula& formula : {moving, picking}) {
    EXPECT_TRUE(gradients_match(formula, in));
    EXPECT_TRUE(second_derivatives_match(formula, in));
  }
}

TEST(Views, RefuseWhatDoesNotFit) {
  const Tensor x = counting({2, 3});
  EXPECT_FAILS(ShapeMismatch, reshape(x, {4, 2}), "reshape: ", "[2, 3]", "[4, 2]");
  EXPECT_FAILS(ShapeMismatch, reshape(x, {-1, 4}), "reshape: ");
  EXPECT_FAILS(ShapeMismatch, reshape(counting({0}), {-1, 0}), "reshape: ");
  EXPECT_FAILS(InvalidArgument, permute_dims(x, {0, 0}), "permute_dims: ");
  EXPECT_FAILS(InvalidArgument, permute_dims(x, {0}), "permute_dims: ");
  EXPECT_FAILS(InvalidArgument, transpose(x, 0, 2), "transpose: ", "2");
  EXPECT_FAILS(InvalidArgument, slice(x, -3, 0, 1), "slice: ", "-3");
  EXPECT_FAILS(InvalidArgument, slice(x, 0, 0, 1, 0), "slice: ", "step");
  EXPECT_FAILS(IndexOutOfRange, select(x, 1, 3), "select: ", "3");
  EXPECT_FAILS(IndexOutOfRange, select(x, 1, -4), "select: ", "-4");
  EXPECT_FAILS(BroadcastIncompatible, broadcast_to(x, {3}), "broadcast_to: ", "[2, 3]", "[3]");
  EXPECT_FAILS(InvalidArgument, broadcast_to(x, {-1, 2, 3}));
  EXPECT_FAILS(InvalidArgument, expand_dims(x, 3), "expand_dims: ");
  EXPECT_FAILS(ShapeMismatch, squeeze(x, 0), "squeeze: ");
}

TEST(Creation, TakesItsDTypeFromItsValues) {
  EXPECT_EQ(zeros({1}).dtype(), DType::Float32);
  EXPECT_EQ(full({1}, 1).dtype(), DType::Int64);
  EXPECT_EQ(full({1}, 1.0).dtype(), DType::Float32);
  EXPECT_EQ(full({1}, true).dtype(), DType::Bool);
  EXPECT_EQ(asarray({1.0}).dtype(), DType::Float64);
  EXPECT_EQ(arange(0, 3).dtype(), DType::Int64);
  EXPECT_EQ(arange(0, 3.0).dtype(), DType::Float32);
  EXPECT_TRUE(has_values(asarray({1.9, -1.9}, {DType::Int8}), {1, -1}));
  EXPECT_TRUE(has_values(full({1}, 0.1, {DType::Float64}), {0.1}));
}

TEST(Creation, LikeATensorIsContiguousAndUntracked) {
  const Tensor y = full_like(matrix_transpose(leaves({counting({2, 3})})[0]), 7);
  EXPECT_TRUE(y.is_contiguous());
  EXPECT_FALSE(y.requires_grad());
  EXPECT_EQ(y.dtype(), DType::Float64);
  EXPECT_TRUE(equals(y, broadcast_to(Array(7), {3, 2})));
}

TEST(Arange, StopsShortOfItsEnd) {
  EXPECT_TRUE(has_values(arange(3, 3), {}));
  EXPECT_TRUE(has_values(arange(0, 0.3, 0.1, {DType::Float64}), {0, 0.1, 0.2}));
  EXPECT_TRUE(has_values(arange(0x1p24, 0x1p24 + 2, 1.0, {DType::Int64}), {0x1p24, 0x1p24 + 1}));
  EXPECT_EQ(arange(INT64_MAX - 2, INT64_MAX).to_vector<int64_t>(),
            (std::vector{INT64_MAX - 2, INT64_MAX - 1}));
  EXPECT_EQ(arange(INT64_MIN, INT64_MAX, INT64_MAX).to_vector<int64_t>(),
            (std::vector<int64_t>{INT64_MIN, -1, INT64_MAX - 1}));
  EXPECT_FAILS(InvalidArgument, arange(0, 1, 0), "arange: ", "step");
  EXPECT_FAILS(InvalidArgument, arange(0, kInf), "arange: ");
  EXPECT_FAILS(InvalidArgument, arange(0, kNaN), "arange: ");
  EXPECT_FAILS(InvalidArgument, arange(INT64_MIN, INT64_MAX));
}

TEST(FromHost, CopiesFromAnyAlignment) {
  const unsigned char bytes[] = {0, 0, 0, 0x80, 0x3f};
  EXPECT_TRUE(has_values(from_host(bytes + 1, DType::Float32, {1}, {DType::Float64}), {1}));
  EXPECT_EQ(from_host(nullptr, DType::Float32, {0}).size(), 0);
  EXPECT_FAILS(InvalidArgument, from_host(nullptr, DType::Float32, {1}));
}

TEST(FromMemory, BorrowsUntilItsLastViewIsGone) {
  const auto owner = std::make_shared<std::array<float, 4>>(std::array{0.F, 1.F, 2.F, 3.F});
  {
    const Tensor view =
        slice(from_memory(&owner->back(), DType::Float32, {4}, {-1}, {}, owner), 0, 0, 2);
    EXPECT_TRUE(has_values(view, {3, 2}));
    assign(view, 9);
    EXPECT_EQ(*owner, (std::array{0.F, 1.F, 9.F, 9.F}));
    EXPECT_EQ(owner.use_count(), 2);
  }
  EXPECT_EQ(owner.use_count(), 1);
}

TEST(FromMemory, ReadOnlyMemoryIsNeverWritten) {
  float value = 1;
  Tensor x = from_memory(&value, DType::Float32, {1, 1}, {1, 1}, {}, {}, true);
  EXPECT_FAILS(InvalidArgument, assign(x, 0), "read-only");
  EXPECT_FAILS(InvalidArgument, x += 1, "read-only");
  EXPECT_FAILS(InvalidArgument, gemm(x, x, {.alpha = 2, .out = x}), "read-only");
  const Tensor leaf = ones({1, 1}, {.requires_grad = true});
  leaf.set_grad(x);
  (leaf * 2).backward();
  EXPECT_TRUE(has_values(leaf.grad(), {3}));
  x.set_requires_grad().set_grad(ones({1, 1}));
  EXPECT_FAILS(InvalidArgument, optim::SGD({x}).step(), "read-only");
  EXPECT_EQ(value, 1);
}

TEST(FromMemory, TwoBorrowsOfOneBufferAreSeenToOverlap) {
  std::vector<float> values(1000);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i);
  assign(from_memory(&values[1], DType::Float32, {999}, {1}, {}),
         from_memory(values.data(), DType::Float32, {999}, {1}, {}));
  for (size_t i = 1; i < values.size(); ++i) ASSERT_EQ(values[i], i - 1);
}

TEST(Assign, BroadcastsAndConverts) {
  const Tensor x = zeros({2, 2}, {DType::Int32});
  assign(x, asarray({1.9, -2.9}));
  EXPECT_TRUE(has_values(x, {1, -2, 1, -2}));
  EXPECT_FAILS(BroadcastIncompatible, assign(x, ones({3, 2, 2})), "assign: ");
  EXPECT_FAILS(InvalidArgument, assign(broadcast_to(ones({1}), {2}), 0), "assign: ");
}

TEST(InPlaceOperators, KeepTheTargetsShapeAndKind) {
  Tensor half = ones({2}, {DType::Float16});
  half += ones({2}, {DType::Float64});
  EXPECT_EQ(half.dtype(), DType::Float16);
  EXPECT_FAILS(BroadcastIncompatible, half += ones({3, 2}), "[3, 2]");
  Tensor whole = ones({2}, {DType::Int32});
  EXPECT_FAILS(DTypeMismatch, whole += 0.5, "int32");
  EXPECT_FAILS(DTypeMismatch, whole /= 2, "int32");
  EXPECT_TRUE(has_values(whole, {1, 1}));
}

bool shows(const Tensor& x, std::string_view text) {
  return to_string(x).find(text) != std::string::npos;
}

TEST(Printing, ShowsValuesAndDType) {
  EXPECT_PRED2(shows, asarray<int32_t>({1, 2, 3}), "[1, 2, 3]");
  EXPECT_PRED2(shows, asarray<int32_t>({1}), "int32");
  EXPECT_PRED2(shows, full({}, INT64_MAX), "9223372036854775807");
  EXPECT_PRED2(shows, asarray({kNaN, -kInf, 0.5}), "-inf");
  EXPECT_PRED2(shows, asarray({1e-30}), "e-30");
  EXPECT_PRED2(shows, empty({0, 3}), "[0, 3]");
}

TEST(Printing, AbridgesALargeTensorWithoutCopyingIt) {
  EXPECT_PRED2(shows, arange(0, 100'000), "...");
  EXPECT_PRED2(shows, arange(0, 100'000), "99999");
  EXPECT_LT(to_string(broadcast_to(ones({1}), {1 << 20, 1 << 20})).size(), 1000);
  EXPECT_LT(to_string(broadcast_to(ones({1}), Shape::filled(kMaxRank, 6))).size(), 1'000'000);
  EXPECT_LT(to_string(empty({1 << 30, 0})).size(), 1000);
}

}  // namespace
}  // namespace tenfuse::test
