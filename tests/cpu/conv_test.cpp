#include <gtest/gtest.h>

#include "support/assertions.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

// float64 takes other routes, and small integers make every sum exact.
TEST(DirectConvKernel, EqualsFloat64InAllThreeDirections) {
  struct Case {
    int64_t groups, channels, outputs, width, taps, stride, dilation;
  };
  // Lanes that are copied, permuted, gathered and broadcast; several strips; several blocks.
  const Case cases[] = {{35, 1, 1, 23, 3, 1, 1}, {9, 4, 4, 11, 3, 2, 1},  {7, 3, 5, 9, 2, 3, 2},
                        {19, 5, 1, 8, 2, 1, 9},  {2, 1, 1, 300, 5, 2, 3}, {11, 12, 12, 20, 3, 1, 1},
                        {5, 8, 8, 13, 3, 2, 1},  {3, 5, 48, 15, 3, 1, 2}};
  Inputs inputs;
  for (const auto& [groups, channels, outputs, width, taps, stride, dilation] : cases) {
    const Tensor x = floor(inputs.uniform({2, groups * channels, 5, width}, -3, 4));
    const Tensor weight = floor(inputs.uniform({groups * outputs, channels, taps, taps}, -1, 2));
    const ConvolutionOptions options = {
        .stride = stride, .padding = taps / 2 * dilation, .dilation = dilation, .groups = groups};
    const auto results = [&](DType dtype) {
      const std::vector<Tensor> leaves = {x.astype(dtype).detach().set_requires_grad(),
                                          weight.astype(dtype).detach().set_requires_grad()};
      const Tensor y = conv2d(leaves[0], leaves[1], {}, options);
      std::vector<Tensor> all = grad(y, leaves, y.detach());
      all.push_back(y);
      return all;
    };
    const std::vector<Tensor> found = results(DType::Float32), expected = results(DType::Float64);
    for (size_t index = 0; index < found.size(); ++index) {
      EXPECT_TRUE(equals(found[index], host(expected[index]))) << groups << " groups, " << index;
    }
  }
}

}  // namespace
}  // namespace tenfuse::test
