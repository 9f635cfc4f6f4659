#include <algorithm>
#include <cmath>
#include <numeric>

#include "conformance/device_test.hpp"
#include "support/formats.hpp"

namespace tenfuse::test {
namespace {

/// Ties, the edges of each format's range, and subnormals of the narrow formats.
std::vector<double> awkward_values(DType dtype) {
  std::vector<double> values = {0};
  const auto add = [&](double value) { values.insert(values.end(), {value, -value}); };
  for (const double value : {1, 3, 17, 127, 128, 255, 257, 448, 464, 465, 2049, 2051, 57344, 61440,
                             65504, 65519, 65520, 16'777'217, 2'147'483'647}) {
    add(value);
  }
  add(0x1p31);
  add(0x1p40 + 0x1p20);
  if (!is_floating(dtype)) return values;
  for (const int bits : {2, 3, 7, 10, 23}) {
    for (const double gaps : {0.5, 0.5625, 1.5}) add(1 + std::ldexp(gaps, -bits));
  }
  for (const int exponent : {-9, -16, -24}) {
    for (const double gaps : {0.25, 0.5, 0.75, 1.0, 1.5, 2.5}) add(std::ldexp(gaps, exponent));
  }
  for (const double value : {0.5, 0.99, 2.5, 1e-30, 1e19, 3.4e38, 1e300, kInf, kNaN}) add(value);
  return values;
}

Array converted(Array values, DType to) {
  for (double& value : values.values) value = reference::convert(value, to, values.dtype);
  return values;
}

CONFORMANCE_SUITE(Cast, cases(every_dtype(), kAllDTypes));

TEST_P(Cast, RoundsSaturatesAndWrapsAsStated) {
  const auto to = variant<DType>();
  SKIP_WITHOUT(to);
  for (const Tensor& x : {tensor(awkward_values(dtype())), normal({1031}, {.scale = 20})}) {
    const Tensor y = x.astype(to);
    EXPECT_EQ(y.dtype(), to);
    EXPECT_TRUE(equals(y, converted(host(x), to)));
  }
}

CONFORMANCE_SUITE(NarrowFloat, cases({DType::Float16, DType::Float8E4M3FN, DType::Float8E5M2}));

TEST_P(NarrowFloat, EveryBitPatternWidensExactlyAndComesBack) {
  std::vector<uint16_t> wide(1 << 16);
  std::vector<uint8_t> narrow(1 << 8);
  std::iota(wide.begin(), wide.end(), 0);
  std::iota(narrow.begin(), narrow.end(), 0);
  const Tensor x = itemsize(dtype()) == 2 ? from_host(wide.data(), dtype(), {1 << 16}, on())
                                          : from_host(narrow.data(), dtype(), {1 << 8}, on());
  const Tensor widened = x.astype(DType::Float32);
  EXPECT_TRUE(equals(widened, host(x)));
  EXPECT_TRUE(equals(widened.astype(dtype()), host(x)));
}

CONFORMANCE_SUITE(Copy, cases(every_dtype()));

TEST_P(Copy, GoesToTheDeviceAndBack) {
  for (const int64_t size : {0, 1, 3, 1031}) {
    const Tensor x = Inputs(dtype()).normal({size});
    const Tensor there = x.to(device());
    EXPECT_EQ(there.device(), device());
    EXPECT_TRUE(same_bits(there.to("cpu"), x));
    EXPECT_EQ(there.to_vector(), host(x).values);
  }
}

TEST_P(Copy, ReadsViewsAtAnyOffset) {
  const Tensor x = normal({11});
  const std::vector<double> values = host(x).values;
  for (int64_t i = 0; i < x.size(); ++i) EXPECT_EQ(select(x, 0, i).item(), values[i]);
  EXPECT_EQ(slice(x, 0, 3, 9).to_vector(), std::vector(values.begin() + 3, values.begin() + 9));
}

TEST_P(Copy, AssignsToAWindowAndNothingBeside) {
  const Tensor x = normal({11});
  const Tensor source = Inputs(dtype(), {}, 2).normal({5});
  Array expected = host(x);
  std::ranges::copy(host(source).values, expected.values.begin() + 1);
  std::ranges::copy(host(source).values, expected.values.begin() + 6);
  assign(slice(x, 0, 1, 6), source);
  assign(slice(x, 0, 6, 11), source.to(device()));
  EXPECT_TRUE(equals(x, expected));
}

TEST_P(Copy, ContiguousTransposes) {
  for (const Shape& shape : {Shape{67, 131}, Shape{3, 64, 32}}) {
    const Tensor x = normal(shape, {.layout = Layout::Transposed});
    const Tensor y = contiguous(x);
    EXPECT_TRUE(y.is_contiguous());
    EXPECT_TRUE(equals(y, host(x)));
  }
}

TEST_P(Copy, FillsNewTensors) {
  dirty_memory();
  EXPECT_TRUE(has_values(zeros({5}, on()), {0, 0, 0, 0, 0}));
  EXPECT_TRUE(has_values(ones({3}, on()), {1, 1, 1}));
  EXPECT_EQ(ones({3}, on()).dtype(), dtype());
  EXPECT_EQ(zeros({0, 3}, on()).shape(), (Shape{0, 3}));
}

CONFORMANCE_SUITE(Transfer, cases());

TEST_P(Transfer, CarriesEveryLayoutBothWays) {
  for (const Layout layout : kLayouts) {
    const Tensor here = Inputs().normal({5, 7}, {.layout = layout});
    EXPECT_TRUE(equals(here.to(device()), host(here))) << name(layout);
    const Tensor there = normal({5, 7}, {.layout = layout});
    EXPECT_TRUE(equals(there.to("cpu"), host(there))) << name(layout);
  }
}

TEST_P(Transfer, SendsTheGradientBack) {
  const Tensor x = asarray({1.F, 2.F}, {.requires_grad = true});
  (x.to(device()) * 3).backward(tensor({1, 2}));
  EXPECT_EQ(x.grad().device(), Device("cpu"));
  EXPECT_TRUE(has_values(x.grad(), {3, 6}));
}

TEST_P(Transfer, AnUploadWaitsForKernelsThatReadItsTarget) {
  const Tensor x = tensor({1, 2});
  const Tensor doubled = x * 2;
  assign(x, asarray({5.F, 6.F}));
  EXPECT_TRUE(has_values(doubled + x, {7, 10}));
}

TEST_P(Transfer, AssignShiftsWithinATensor) {
  const Tensor x = normal({5001});
  Array expected = host(x);
  std::shift_right(expected.values.begin(), expected.values.end(), 1);
  assign(slice(x, 0, 1, {}), slice(x, 0, 0, -1));
  EXPECT_TRUE(equals(x, expected));
}

TEST_P(Transfer, ArangeCountsExactly) {
  const TensorOptions there = {.device = device()};
  EXPECT_TRUE(has_values(arange(5, -2, -3, there), {5, 2, -1}));
  EXPECT_TRUE(has_values(arange(0, 1, 0.25, there), {0, 0.25, 0.5, 0.75}));
  EXPECT_TRUE(has_values(arange(16'777'216, 16'777'218, 1, there), {16'777'216, 16'777'217}));
  EXPECT_EQ(select(arange(0, 100'001, 1, there), 0, -1).item<int64_t>(), 100'000);
}

TEST_P(Transfer, CastsAreDifferentiable) {
  SKIP_WITHOUT(DType::BFloat16);
  EXPECT_TRUE(gradients_match([](const auto& in) { return astype(in[0], DType::BFloat16); },
                              {normal({9})}));
}

}  // namespace
}  // namespace tenfuse::test
