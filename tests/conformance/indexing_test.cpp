#include "conformance/device_test.hpp"

namespace tenfuse::test {
namespace {

constexpr Draw kIndices = {.dtype = DType::Int64};

Formula selection(int64_t axis) {
  return [=](const auto& in) { return index_select(in[0], axis, in[1]); };
}

Formula addition(int64_t axis) {
  return [=](const auto& in) { return index_add(in[0], axis, in[1], in[2]); };
}

CONFORMANCE_SUITE(IndexSelect, cases(every_dtype()));

TEST_P(IndexSelect, CopiesEntriesAlongEachAxis) {
  for (const Shape& shape : {Shape{5, 7, 9}, Shape{37, 3, 64}}) {
    const Tensor x = normal(shape);
    for (const int64_t axis : {0, 1, -1}) {
      const Tensor index = uniform({13}, 0, static_cast<double>(shape[axis]), kIndices);
      EXPECT_TRUE(equals(index_select(x, axis, index), index_select(host(x), axis, host(index))));
    }
  }
}

CONFORMANCE_SUITE(IndexAdd, cases({DType::Float64, DType::Float32, DType::Float16, DType::BFloat16,
                                   DType::Int64, DType::Int32}));

TEST_P(IndexAdd, SumsRepeatedIndices) {
  EXPECT_TRUE(values_match(
      addition(0), {normal({7, 131}), uniform({1031}, 0, 6, kIndices), normal({1031, 131})}));
  EXPECT_TRUE(values_match(addition(1),
                           {normal({3, 5, 7}), uniform({9}, 0, 5, kIndices), normal({3, 9, 7})}));
  EXPECT_TRUE(values_match(addition(0),
                           {normal({1031}), uniform({5003}, 0, 1031, kIndices), normal({5003})}));
}

CONFORMANCE_SUITE(NarrowIndexAdd, cases({DType::Int8, DType::Float8E4M3FN}));

TEST_P(NarrowIndexAdd, AddsUpWiderThanItsDType) {
  const Tensor y =
      index_add(tensor({96}), 0, tensor({0, 0, 0, 0}, kIndices), tensor({96, 1, -96, -96}));
  EXPECT_EQ(y.dtype(), dtype());
  EXPECT_TRUE(has_values(y, {1}));
}

CONFORMANCE_SUITE(IndexGradient, cases(floats()));

TEST_P(IndexGradient, IsSummedOverARepeatedIndex) {
  const Tensor index = tensor({2, 0, 2, 2}, kIndices);
  EXPECT_TRUE(gradients_match(selection(1), {normal({2, 3, 5}), index}));
  EXPECT_TRUE(gradients_match(addition(1), {normal({2, 3, 5}), index, normal({2, 4, 5})}));
}

CONFORMANCE_SUITE(IndexLayout, cases({DType::Float32}, kLayouts));

TEST_P(IndexLayout, GivesTheValuesOfADenseCopy) {
  const Draw draw = {.layout = variant<Layout>()};
  const Tensor index = uniform({24}, 0, 24, {.dtype = DType::Int32, .layout = draw.layout});
  for (const int64_t axis : {0, 1}) {
    EXPECT_TRUE(values_match(selection(axis), {normal({24, 40}, draw), index}));
    EXPECT_TRUE(
        values_match(addition(axis), {normal({24, 24}, draw), index, normal({24, 24}, draw)}));
  }
}

CONFORMANCE_SUITE(Index, cases());

TEST_P(Index, AddsInTheOrderOfItsEntries) {
  // In float32 only this order gives 1: 1e8 swallows the first 1, and is gone before the last.
  const Tensor y =
      index_add(tensor({0}), 0, tensor({0, 0, 0, 0}, kIndices), tensor({1e8, 1, -1e8, 1}));
  EXPECT_TRUE(has_values(y, {1}));
}

TEST_P(Index, MayBeEmpty) {
  const Tensor x = normal({3, 4});
  const Tensor none = tensor({}, kIndices);
  EXPECT_EQ(index_select(x, 1, none).shape(), (Shape{3, 0}));
  EXPECT_TRUE(equals(index_add(x, 1, none, normal({3, 0})), host(x)));
}

TEST_P(Index, OutOfRangeIsReportedAndTheDeviceStaysUsable) {
  const Tensor x = tensor({1, 2, 3});
  for (const double bad : {3.0, -1.0, 0x1p32, 0x1p40}) {
    const Tensor index = tensor({0, bad}, kIndices);
    EXPECT_FAILS(IndexOutOfRange, index_select(x, 0, index).to_vector(), "index_select") << bad;
    EXPECT_FAILS(IndexOutOfRange, (index_add(x, 0, index, tensor({1, 1})), synchronize(device())),
                 "index_add")
        << bad;
    EXPECT_TRUE(has_values(x + x, {2, 4, 6}));
  }
}

}  // namespace
}  // namespace tenfuse::test
