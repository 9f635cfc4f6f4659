#include <algorithm>
#include <cmath>
#include <numeric>

#include "conformance/device_test.hpp"
#include "tenfuse/ops/sorting.hpp"
#include "tenfuse/ops/statistics.hpp"

namespace tenfuse::test {
namespace {

constexpr Draw kPositions = {.dtype = DType::Int64};

DTypes compute_types() { return {DType::Float64, DType::Float32, DType::Int64, DType::Int32}; }

/// A language model's vocabulary, or less for a GPU that the CPU emulates.
int64_t long_line(Device device) { return backend_for(device).is_emulated() ? 5003 : 50257; }

/// Around the sizes of warps, workgroups and tiles, with few lines and with many.
std::vector<Shape> shapes(Device device) {
  return {{1, 1, 1},   {3, 2, 1},   {70, 31, 1},  {5, 33, 3},
          {2, 257, 1}, {2, 9, 530}, {1, 1025, 9}, {1, long_line(device), 1}};
}

/// What `work` makes of each line along the middle axis of `x`: `length` values.
Array by_line(const Tensor& x, int64_t length,
              const std::function<std::vector<double>(std::vector<double>)>& work) {
  const Array values = host(x);
  const int64_t extent = x.shape()[1], inner = x.shape()[2];
  Array result({x.shape()[0], length, inner}, DType::Float64);
  for (int64_t outer = 0; outer < x.shape()[0]; ++outer) {
    for (int64_t i = 0; i < inner; ++i) {
      std::vector<double> line(extent);
      for (int64_t j = 0; j < extent; ++j)
        line[j] = values.values[(outer * extent + j) * inner + i];
      line = work(line);
      for (int64_t j = 0; j < length; ++j)
        result.values[(outer * length + j) * inner + i] = line[j];
    }
  }
  return result;
}

AssertionResult scans(const Tensor& x, bool product) {
  const Array expected = by_line(x, x.shape()[1], [=](std::vector<double> line) {
    for (size_t j = 1; j < line.size(); ++j)
      line[j] = product ? line[j - 1] * line[j] : line[j - 1] + line[j];
    return line;
  });
  return equals((product ? cumulative_prod : cumulative_sum)(x, 1, x.dtype(), false), expected)
         << " for " << x.shape();
}

Array first_in_order(const Tensor& x, int64_t count, bool descending) {
  return by_line(x, count, [=](const std::vector<double>& line) {
    std::vector<double> order(line.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](double first, double second) {
      const double low = line[static_cast<size_t>(descending ? second : first)];
      const double high = line[static_cast<size_t>(descending ? first : second)];
      return low < high || (std::isnan(high) && !std::isnan(low));
    });
    return order;
  });
}

AssertionResult sorts(const Tensor& x) {
  for (const bool descending : {false, true}) {
    AssertionResult result =
        equals(argsort(x, 1, descending), first_in_order(x, x.shape()[1], descending));
    if (!result) return result << " for " << x.shape() << (descending ? ", descending" : "");
  }
  return testing::AssertionSuccess();
}

AssertionResult selects(const Tensor& x, int64_t k) {
  for (const bool largest : {false, true}) {
    AssertionResult result = equals(topk(x, k, 1, largest).indices, first_in_order(x, k, largest));
    if (!result)
      return result << " for " << k << " of " << x.shape() << (largest ? ", largest" : "");
  }
  return testing::AssertionSuccess();
}

/// Each element is one of `choices`.
Tensor drawn_from(Inputs& inputs, const Shape& shape, const std::vector<double>& choices,
                  const Draw& draw = {}) {
  std::vector<double> values(shape.numel());
  for (double& value : values) value = choices[inputs.below(std::ssize(choices))];
  return inputs.tensor(shape, values, draw);
}

CONFORMANCE_SUITE(Scan, cases(compute_types()));

// These sums and products are exact in any order.
TEST_P(Scan, CombinesEachLineUpToEachElement) {
  for (const Shape& shape : shapes(device())) {
    EXPECT_TRUE(scans(drawn_from(*this, shape, {-3, -1, 0, 2, 5}), false));
    EXPECT_TRUE(scans(drawn_from(*this, shape, {-1, 1}), true));
  }
  EXPECT_TRUE(scans(drawn_from(*this, {9, 12, 2}, {-2, 1, 3}), true));
}

CONFORMANCE_SUITE(Argsort, cases(compute_types()));

TEST_P(Argsort, OrdersEachLineAndKeepsTiesInPlace) {
  for (const Shape& shape : shapes(device())) EXPECT_TRUE(sorts(uniform(shape, -1e6, 1e6)));
  for (const Shape& shape : {Shape{3, 20, 2}, Shape{1, 5003, 1}})
    EXPECT_TRUE(sorts(drawn_from(*this, shape, {-7, 0, 1, 300})));
}

TEST_P(Argsort, OrdersTheEndsOfItsDType) {
  const double most = dtype() == DType::Int32 ? 0x1p31 - 1 : 0x1p62;
  std::vector<double> choices = {-most - 1, -1, 0, 1, most};
  if (dtype() != DType::Int32) choices.insert(choices.end(), {0x1p31, 0x1p32, -0x1p32});
  if (is_floating(dtype())) choices.insert(choices.end(), {kNaN, -kNaN, kInf, -kInf, -0.0});
  for (const Shape& shape : {Shape{4, 19, 1}, Shape{1, 3001, 1}}) {
    const Tensor x = drawn_from(*this, shape, choices);
    EXPECT_TRUE(sorts(x));
    EXPECT_TRUE(selects(x, 7));
  }
}

TEST_P(Argsort, GivesTheFirstFewAlone) {
  EXPECT_TRUE(selects(uniform({1, long_line(device()), 1}, -1e6, 1e6), 50));
  const Tensor x = uniform({1, 2500, 2}, -300, 300);
  for (const int64_t k : {1, 33, 1100, 2499}) EXPECT_TRUE(selects(x, k));
  std::vector<double> rising(5000);
  std::iota(rising.begin(), rising.end(), 0);
  EXPECT_TRUE(selects(tensor({1, 5000, 1}, rising), 40));
}

TEST_P(Argsort, GivesTheFirstFewOfManyLinesSideBySide) {
  std::vector<double> choices = {-7, 0, 1, 300};
  if (is_floating(dtype())) choices.push_back(kNaN);
  EXPECT_TRUE(selects(uniform({2, 101, 275}, -1e6, 1e6), 3));
  EXPECT_TRUE(selects(drawn_from(*this, {1, 700, 19}, choices), 40));
}

CONFORMANCE_SUITE(ScanAndSortLayout, cases({DType::Float32}, kLayouts));

TEST_P(ScanAndSortLayout, GivesTheValuesOfADenseCopy) {
  for (const Shape& shape : {Shape{3, 300, 10}, Shape{9, 70, 1}}) {
    const Tensor x = drawn_from(*this, shape, {-9, -4, 0, 1, 2, 7}, {.layout = variant<Layout>()});
    EXPECT_TRUE(scans(x, false));
    EXPECT_TRUE(sorts(x));
    EXPECT_TRUE(selects(x, 3));
  }
}

CONFORMANCE_SUITE(CumulativeSum, cases());

TEST_P(CumulativeSum, PassesOnNaNAndInfinityAndNothingBeforeThem) {
  EXPECT_TRUE(
      has_values(cumulative_sum(tensor({1, kInf, 2, -kInf, 3})), {1, kInf, kInf, kNaN, kNaN}));
  EXPECT_TRUE(has_values(cumulative_prod(tensor({2, 0, kInf, 3})), {2, 0, kNaN, kNaN}));
}

TEST_P(CumulativeSum, OfIntegersCarriesPast32BitsAndWrapsAtItsOwnWidth) {
  const std::vector<double> values(3, 0x1p31 - 1);
  EXPECT_TRUE(
      has_values(cumulative_sum(tensor(values, kPositions)), {0x1p31 - 1, 0x1p32 - 2, 0x3p31 - 3}));
  EXPECT_TRUE(has_values(cumulative_sum(tensor(values, kPositions), 0, DType::Int32),
                         {0x1p31 - 1, -2, 0x1p31 - 3}));
}

TEST_P(CumulativeSum, HasTheSameBitsOnEveryRun) {
  const Tensor x = normal({3, 20011});
  EXPECT_TRUE(same_bits(cumulative_sum(x, 1), cumulative_sum(x, 1)));
}

}  // namespace
}  // namespace tenfuse::test
