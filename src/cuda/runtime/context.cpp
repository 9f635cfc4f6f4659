#include "cuda/runtime/context.hpp"

#include <climits>

#include "core/fail.hpp"
#include "cuda/runtime/compiler.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cuda {
namespace {

constexpr int kOldestComputeCapability = 80;
// Earlier drivers cannot put overlapping kernels into a graph.
constexpr int kOldestOverlappingDriver = 12030;

Hardware describe_gpu(int gpu) {
  constexpr const char* kAction = "asking for the GPU's properties";
  const auto attribute = [&](DeviceAttribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, gpu), kAction);
    return value;
  };
  std::array<char, 256> name{};
  size_t memory_bytes = 0;
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, gpu), kAction);
  check(driver().cuDeviceTotalMem(&memory_bytes, gpu), kAction);
  using enum DeviceAttribute;
  return {
      .name = name.data(),
      .compute_capability =
          10 * attribute(ComputeCapabilityMajor) + attribute(ComputeCapabilityMinor),
      .multiprocessors = attribute(MultiprocessorCount),
      .shared_bytes_per_block = attribute(SharedBytesPerBlockOptIn),
      .shared_bytes_per_multiprocessor = attribute(SharedBytesPerMultiprocessor),
      .l2_bytes = attribute(L2Bytes),
      .memory_bytes = static_cast<int64_t>(memory_bytes),
      .clock_hertz = 1e3 * attribute(ClockKilohertz),
      // The bus moves data on both edges of its clock.
      .memory_bytes_per_second =
          2e3 * attribute(MemoryClockKilohertz) * attribute(MemoryBusBits) / 8,
  };
}

// A `Launch` as the driver takes it.
class DriverLaunch {
 public:
  DriverLaunch(const Launch& launch, bool overlap)
      : config_{.grid = launch.grid,
                .block = launch.block,
                .shared_bytes = static_cast<unsigned>(launch.shared_bytes),
                .stream = current_stream(),
                .attributes = attributes_.data()} {
    if (launch.cluster > 1) add({LaunchAttribute::Id::ClusterDimension, {launch.cluster, 1, 1}});
    if (overlap) add({LaunchAttribute::Id::ProgrammaticStreamSerialization, {1}});
  }
  DriverLaunch(const DriverLaunch&) = delete;
  DriverLaunch& operator=(const DriverLaunch&) = delete;

  const LaunchConfig* config() const { return &config_; }

 private:
  void add(const LaunchAttribute& attribute) { attributes_[config_.attribute_count++] = attribute; }

  std::array<LaunchAttribute, 2> attributes_{};
  LaunchConfig config_;
};

}  // namespace

// The CUDA runtime takes its current device from the thread's context, so one that is left behind
// moves a framework's next allocation to this GPU. With a single GPU that changes nothing, and a
// thread that had no context keeps this one, which saves two calls a launch.
Context::Current::Current(ContextHandle handle, bool has_peers) {
  check(driver_.cuCtxGetCurrent(&displaced_), "asking for the current context");
  if (displaced_ == handle) return;
  check(driver_.cuCtxSetCurrent(handle), "switching to the device");
  restores_ = has_peers || displaced_ != nullptr;
}

Context::Current::~Current() {
  if (restores_) driver_.cuCtxSetCurrent(displaced_);
}

Context::Context(int index, size_t kernels_outlived)
    : device_(DeviceType::Cuda, index), kernels_(kernels_outlived) {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "counting the GPUs");
  has_peers_ = count > 1;
  check(driver().cuDeviceGet(&gpu_, index), "finding the GPU");
  hardware_ = describe_gpu(gpu_);
  if (hardware_.compute_capability < kOldestComputeCapability) {
    fail<BackendUnavailable>(to_string(device_), hardware_.name, " is ", hardware_.architecture(),
                             ", and the kernels need sm_80 (Ampere) or later; use device webgpu");
  }
  // Without a compiler the device is unavailable, which must show now and not at its first kernel.
  check_compiles_for(hardware_);
  can_overlap_ = hardware_.compute_capability >= 90 && driver_version() >= kOldestOverlappingDriver;
  check(driver().cuDevicePrimaryCtxRetain(&handle_, gpu_), "starting the device");
}

// The answer is not cached, since a destroyed stream's handle may come back on another GPU.
// cuStreamGetDevice would be shorter, but it needs CUDA 12.8 and can invalidate a capture.
void Context::check_stream() const {
  constexpr const char* kAction = "asking for the stream's device";
  const Stream stream = current_stream();
  if (stream == nullptr) return;
  ContextHandle owner = nullptr;
  const Status status = driver().cuStreamGetCtx(stream, &owner);
  // A CUDA 12 driver does not answer for the stream of a green context.
  if (status == Status::NotSupported) return;
  check(status, kAction);
  if (owner == handle_) return;
  const Current of_stream(owner, has_peers_);
  int gpu = 0;
  check(driver().cuCtxGetDevice(&gpu), kAction);
  if (gpu != gpu_) {
    fail<InvalidArgument>(to_string(device_), "the current stream belongs to cuda:", gpu,
                          "; use a stream of ", device_, ", or the default one");
  }
}

void Context::launch_with(const Function& function, const Launch& launch,
                          const void* const* arguments) const {
  const DriverLaunch request(launch, launch.overlap && can_overlap_);
  check(driver().cuLaunchKernelEx(request.config(), function->handle(), arguments, nullptr),
        "launching a kernel");
  kernels_.hold_for_launch(function);
}

int Context::resident_clusters(const Function& function, const Launch& launch) const {
  const DriverLaunch request(launch, /*overlap=*/false);
  int clusters = 0;
  check(driver().cuOccupancyMaxActiveClusters(&clusters, function->handle(), request.config()),
        "counting resident clusters");
  return clusters;
}

Dim3 linear_grid(int64_t blocks) {
  if (blocks > INT_MAX) {
    fail<InvalidArgument>("cuda", "the tensor needs ", blocks, " blocks, and a grid holds ",
                          INT_MAX);
  }
  return {static_cast<unsigned>(blocks)};
}

Stream current_stream() { return current_context().stream; }

}  // namespace tenfuse::cuda
