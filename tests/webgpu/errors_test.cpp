#include <sys/resource.h>

#include "platform/shared_library.hpp"
#include "webgpu/adapter_test.hpp"

namespace tenfuse::test {
namespace {

using Errors = AdapterTest;

AssertionResult still_works(Device device) {
  return has_values(ones({2}, {.device = device}) + 1, {2, 2});
}

TEST(Library, AMissingOrForeignOneSaysWhatToInstall) {
  EXPECT_FAILS(BackendUnavailable, webgpu::open_api("/no/libwgpu_native.so"), "wgpu-native 27");
  EXPECT_FAILS(BackendUnavailable, webgpu::open_api(platform::library_file_name("z", "1")),
               "lacks wgpuGetVersion", "wgpu-native 27");
}

TEST_F(Errors, Float64SaysWhatToUse) {
  Inputs inputs(DType::Float64, device());
  const Tensor x = inputs.normal({4, 4});
  const Tensor index = inputs.tensor({0, 1, 2, 3}, {.dtype = DType::Int64});
  EXPECT_FAILS(DTypeMismatch, x + x, "float64", "use float32");
  EXPECT_FAILS(DTypeMismatch, matmul(x, x), "use float32");
  EXPECT_FAILS(DTypeMismatch, sum(x), "use float32");
  EXPECT_FAILS(DTypeMismatch, argmax(x), "use float32");
  EXPECT_FAILS(DTypeMismatch, softmax(x), "use float32");
  EXPECT_FAILS(DTypeMismatch, index_select(x, 0, index), "use float32");
  EXPECT_FAILS(DTypeMismatch, ones({4}, {.device = device()}).astype(DType::Float64),
               "use float32");
  EXPECT_TRUE(still_works(device()));
}

TEST_F(Errors, ATensorPastTheBufferLimitIsOutOfMemory) {
  EXPECT_FAILS(OutOfMemory,
               empty({hardware().buffer_bytes + 1}, {.dtype = DType::UInt8, .device = device()}),
               "limit");
  EXPECT_TRUE(still_works(device()));
}

/// Caps the process's address space, which is a software driver's memory, while it lives.
class AddressLimit {
 public:
  explicit AddressLimit(rlim_t bytes) {
    getrlimit(RLIMIT_AS, &before_);
    const rlimit lowered{std::min(bytes, before_.rlim_cur), before_.rlim_max};
    setrlimit(RLIMIT_AS, &lowered);
  }
  AddressLimit(const AddressLimit&) = delete;
  AddressLimit& operator=(const AddressLimit&) = delete;
  ~AddressLimit() { setrlimit(RLIMIT_AS, &before_); }

 private:
  rlimit before_{};
};

TEST_F(Errors, ExhaustedMemoryIsOutOfMemory) {
  if (std::getenv("TENFUSE_TEST_SANITIZED") != nullptr) {
    GTEST_SKIP() << "a sanitizer needs terabytes of addresses";
  }
  // WebGPU touches no memory before its first use.
  const auto fill = [] {
    const AddressLimit limit(backend_for(device()).is_emulated() ? 16ULL << 30 : RLIM_INFINITY);
    const int64_t bytes = std::min(hardware().buffer_bytes, int64_t{1} << 36);
    std::vector<Tensor> held(1024);
    for (Tensor& tensor : held)
      tensor = empty({bytes}, {.dtype = DType::UInt8, .device = device()});
  };
  EXPECT_FAILS(OutOfMemory, fill(), "webgpu");
  EXPECT_TRUE(still_works(device()));
  empty_cache(device());
}

TEST_F(Errors, AValidationErrorIsTyped) {
  TestBackend& backend = TestBackend::start(hardware());
  EXPECT_FAILS(InvalidArgument, webgpu::compile(backend.gpu(), "fn main( {", {}), "custom");
  EXPECT_FAILS(InvalidArgument, backend.gpu().create_buffer(16, WGPUBufferUsage_None), "usage");
  EXPECT_TRUE(still_works(backend.device()));
}

TEST_F(Errors, ALostDeviceIsUnavailable) {
  const std::vector<std::function<void(const Tensor&)>> first_uses = {
      [](const Tensor& x) { (void)(x + x); }, [](const Tensor& x) { x.to_vector<float>(); },
      [](const Tensor& x) { synchronize(x.device()); },
      [](const Tensor& x) { empty({1 << 20}, {.device = x.device()}); }};
  for (const auto& use : first_uses) {
    TestBackend& backend = TestBackend::start(hardware());
    const Tensor x = ones({4}, {.device = backend.device()});
    webgpu::api().DeviceDestroy(backend.gpu().handle());
    EXPECT_FAILS(BackendUnavailable, use(x), "lost");
    EXPECT_FAILS(BackendUnavailable, x.to_vector<float>(), "lost");
  }
  EXPECT_TRUE(still_works(device()));
}

using FaultyDriver = AdapterTest;

TEST_F(FaultyDriver, ALossDuringASubmissionOrAWaitIsUnavailable) {
  std::string error;
  const auto loader = platform::SharedLibrary::open("libvulkan.so.1", &error);
  const auto report_loss =
      reinterpret_cast<void (*)(bool, bool)>(loader ? loader->symbol("report_loss") : nullptr);
  if (report_loss == nullptr) GTEST_SKIP() << "needs faulty_driver on the library path";

  const std::vector<std::function<void(const Tensor&)>> first_uses = {
      [](const Tensor& x) { (x + x).to_vector<float>(); },
      [](const Tensor& x) { synchronize((x + x).device()); },
      [](Tensor x) {
        for (int i = 0; i < 1000; ++i) x = x + x;
      }};
  for (const bool in_submits : {true, false}) {
    for (const auto& use : first_uses) {
      const Device doomed = TestBackend::start(hardware()).device();
      const Tensor x = ones({4}, {.device = doomed});
      ASSERT_TRUE(has_values(x + x, {2, 2, 2, 2}));
      report_loss(in_submits, !in_submits);
      EXPECT_FAILS(BackendUnavailable, use(x), "lost");
      report_loss(false, false);
      EXPECT_FAILS(BackendUnavailable, x.to_vector<float>(), "lost");
      EXPECT_FAILS(BackendUnavailable, empty_cache(doomed), "lost");
    }
  }
  EXPECT_TRUE(still_works(device()));
}

TEST_F(Errors, TooManyTensorsForTheAdapterSaysToSplit) {
  webgpu::Hardware few = hardware();
  few.storage_bindings = 3;
  Inputs inputs(DType::Float32, TestBackend::start(few).device());
  const Tensor x = inputs.normal({4});
  const auto three = [](const Expr& a, const Expr& b, const Expr& c) { return a * b + c; };
  EXPECT_FAILS(InvalidArgument, fused_map(three, x, inputs.normal({4}), inputs.normal({4})),
               "4 tensors", "at most 3");
}

}  // namespace
}  // namespace tenfuse::test
