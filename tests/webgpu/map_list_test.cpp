// Lists of maps, under WebGPU's limit on the bindings of a kernel.

#include "webgpu/adapter_test.hpp"

namespace tenfuse::test {
namespace {

class MapLists : public AdapterTest {
 protected:
  static TestBackend& with_bindings(int64_t count) {
    webgpu::Hardware limits = hardware();
    limits.storage_bindings = std::min(count, limits.storage_bindings);
    return TestBackend::start(limits);
  }

  template <class Work>
  static int64_t dispatches(TestBackend& backend, const Work& work) {
    const int64_t before = backend.runner().queue().dispatches();
    work();
    return backend.runner().queue().dispatches() - before;
  }
};

TEST_F(MapLists, ALaunchTakesAsManyParametersAsItCanBind) {
  TestBackend& backend = with_bindings(8);
  const TensorOptions options{.dtype = DType::Float32, .device = backend.device()};
  std::vector<Tensor> parameters;
  for (int i = 1; i <= 21; ++i) {
    parameters.push_back(zeros({i}, options).set_requires_grad());
    parameters.back().set_grad(full({i}, i, options));
  }
  // Beside the totals, there is room for seven gradients. The total and its root take two more.
  Tensor norm;
  EXPECT_EQ(dispatches(backend, [&] { norm = nn::get_total_norm(parameters); }), 3 + 2);
  EXPECT_FLOAT_EQ(nn::clip_grad_norm_(parameters, 1e9).item<float>(), 21.0F * 22 / 2);

  // Beside the rates, there is room for three parameters. One more launch counts the step.
  const optim::SGD optimizer(parameters, {.lr = 1});
  optimizer.step();
  EXPECT_EQ(dispatches(backend, [&] { optimizer.step(); }), 7 + 1);
  for (int i = 1; i <= 21; ++i)
    EXPECT_TRUE(has_values(parameters[i - 1], std::vector<double>(i, -2 * i)));
}

TEST_F(MapLists, PartsOfOneBufferKeepTheirNeighbours) {
  for (const DType dtype : {DType::Float32, DType::BFloat16}) {
    const Tensor memory = ones({128}, {.dtype = dtype, .device = device()});
    std::vector<double> expected(128, 1);
    std::vector<Tensor> parameters;
    for (const auto& [first, last] : {std::pair(0, 3), {3, 6}, {8, 13}, {16, 17}, {24, 64}}) {
      parameters.push_back(slice(memory, 0, first, last).detach().set_requires_grad());
      parameters.back().set_grad(slice(memory, 0, 64 + first, 64 + last));
      std::fill(&expected[first], &expected[last], -2);
    }
    optim::SGD(parameters, {.lr = 3}).step();
    EXPECT_TRUE(has_values(memory, expected)) << dtype;
  }
}

}  // namespace
}  // namespace tenfuse::test
