#include "webgpu/adapter_test.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>

#include "webgpu/gemm.hpp"

namespace tenfuse::test {

TestBackend& TestBackend::start(const webgpu::Hardware& hardware) {
  static int count = 0;
  webgpu::Adapter adapter = webgpu::adapters()[0];
  adapter.hardware = hardware;
  const auto backend = std::make_shared<TestBackend>(adapter, Device(DeviceType::Custom, count++));
  register_backend(backend->device(), backend);
  return *backend;
}

void TestBackend::gemm(const GemmDesc& desc) {
  if (!pinned_) return WebGpuBackend::gemm(desc);
  webgpu::GemmKernel kernel = *pinned_;
  kernel.chunk =
      std::min(kernel.chunk, webgpu::problem_of(desc, runner().hardware()).longest_chunk);
  webgpu::gemm(runner(), desc, kernel);
}

void AdapterTest::SetUp() {
  static std::once_flag once;
  std::call_once(once, [] { add_library_directory(TENFUSE_LIBRARY_DIRECTORY); });
  reset_stats();
  try {
    backend_for(device());
  } catch (const BackendUnavailable& error) {
    GTEST_SKIP() << error.what();
  }
}

void AdapterTest::TearDown() { EXPECT_EQ(stats().cpu_fallbacks, 0); }

namespace {

using testing::HasSubstr;
using Adapters = AdapterTest;

TEST_F(Adapters, RealGpusComeFirst) {
  EXPECT_TRUE(std::ranges::is_sorted(webgpu::adapters(), {}, [](const webgpu::Adapter& adapter) {
    return adapter.hardware.kind;
  }));
}

TEST_F(Adapters, ASoftwareOneIsNeverTheBestDevice) {
  EXPECT_EQ(backend_for(device()).is_emulated(), hardware().kind == webgpu::AdapterKind::Software);
  EXPECT_FALSE(backend_for(best_device()).is_emulated());
}

TEST_F(Adapters, TheDescriptionHasTheNameAndTheLimits) {
  const std::string text = backend_for(device()).description();
  EXPECT_THAT(text, HasSubstr(webgpu::adapters()[0].name));
  EXPECT_THAT(text, HasSubstr(std::to_string(hardware().binding_bytes >> 20) + " MiB"));
}

TEST_F(Adapters, MetalNamesOnlyThoseOnMetal) {
  const int count =
      std::ranges::count(webgpu::adapters(), WGPUBackendType_Metal, &webgpu::Adapter::api);
  EXPECT_FAILS(BackendUnavailable, backend_for(Device(DeviceType::Metal, count)), "metal");
}

TEST_F(Adapters, PeakFlopsAreMeasured) {
  EXPECT_GT(backend_for(device()).measure_peak_flops(DType::Float32), 0);
}

// Runs in a new process, which has not looked for adapters yet.
TEST(AdaptersDeathTest, NoDriverIsAQuietTypedError) {
#ifdef __APPLE__
  GTEST_SKIP() << "Metal's driver cannot be hidden";
#endif
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto look = [] {
    for (const char* name : {"VK_ICD_FILENAMES", "VK_DRIVER_FILES"}) setenv(name, "/no/driver", 1);
    add_library_directory(TENFUSE_LIBRARY_DIRECTORY);
    const bool says_so =
        fails(typeid(BackendUnavailable), [] { backend_for("webgpu"); }, {"webgpu", "install"});
    std::exit(says_so ? 0 : 1);
  };
  EXPECT_EXIT(look(), testing::ExitedWithCode(0), "^$");
}

using ExitDeathTest = AdapterTest;

TEST_F(ExitDeathTest, WorkInFlightAndLiveTensorsAreQuiet) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto leave = [] {
    static Tensor x = ones({1000}, {.device = device()});
    for (int step = 0; step < 200; ++step) x = x + x;
    std::exit(0);
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(0), "^$");
}

TEST_F(ExitDeathTest, AChildOfForkGetsATypedError) {
  GTEST_FLAG_SET(death_test_style, "fast");
  const Tensor x = ones({4}, {.device = device()});
  const auto use = [&] {
    std::_Exit(fails(typeid(BackendUnavailable), [&] { (void)(x + x); }, {"fork"}) ? 0 : 1);
  };
  EXPECT_EXIT(use(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tenfuse::test
