#include "cuda/runtime/driver.hpp"

#include <pthread.h>

#include <atomic>
#include <string>

#include "core/fail.hpp"
#include "platform/shared_library.hpp"

namespace tenfuse::cuda {
namespace {

static_assert(sizeof(LaunchAttribute) == 72 && sizeof(LaunchConfig) == 56);
static_assert(sizeof(TensorMap) == 128);

constinit std::atomic<bool> forked = false;

platform::SharedLibrary open_library() {
  std::string error;
  if (auto library =
          platform::SharedLibrary::open(platform::library_file_name("cuda", "1"), &error)) {
    return *library;
  }
  fail<BackendUnavailable>("cuda", "found no NVIDIA driver (", error,
                           "); on a machine with an NVIDIA GPU, install driver 525 or later");
}

Driver bind_entry_points(const platform::SharedLibrary& library) {
  Driver api{};
  const auto bind = [&]<class Pointer>(Pointer& pointer, const char* symbol) {
    pointer = reinterpret_cast<Pointer>(library.symbol(symbol));
    if (pointer == nullptr) {
      fail<BackendUnavailable>("cuda", "the NVIDIA driver lacks ", symbol,
                               "; install driver 525 or later");
    }
  };
#define BIND(name) bind(api.name, #name)
#define BIND_V2(name) bind(api.name, #name "_v2")
  BIND(cuInit);
  BIND(cuDriverGetVersion);
  BIND(cuGetErrorName);
  BIND(cuGetErrorString);
  BIND(cuDeviceGetCount);
  BIND(cuDeviceGet);
  BIND(cuDeviceGetName);
  BIND(cuDeviceGetAttribute);
  BIND_V2(cuDeviceTotalMem);
  BIND(cuDevicePrimaryCtxRetain);
  BIND(cuCtxGetCurrent);
  BIND(cuCtxSetCurrent);
  BIND(cuCtxGetDevice);
  BIND_V2(cuMemAlloc);
  BIND_V2(cuMemFree);
  BIND(cuPointerGetAttributes);
  BIND(cuMemHostAlloc);
  BIND_V2(cuMemcpyHtoDAsync);
  BIND_V2(cuMemcpyDtoHAsync);
  BIND(cuMemsetD32Async);
  BIND(cuModuleLoadData);
  BIND(cuModuleGetFunction);
  BIND(cuFuncGetAttribute);
  BIND(cuFuncSetAttribute);
  BIND(cuOccupancyMaxActiveBlocksPerMultiprocessor);
  BIND(cuOccupancyMaxActiveClusters);
  BIND(cuLaunchKernelEx);
  BIND(cuTensorMapEncodeTiled);
  BIND(cuStreamCreate);
  BIND_V2(cuStreamDestroy);
  BIND(cuStreamGetCtx);
  BIND(cuStreamSynchronize);
  BIND(cuStreamWaitEvent);
  BIND(cuEventCreate);
  BIND_V2(cuEventDestroy);
  BIND(cuEventRecord);
  BIND(cuEventSynchronize);
  BIND(cuEventElapsedTime);
  BIND_V2(cuStreamBeginCapture);
  BIND(cuStreamEndCapture);
  BIND_V2(cuStreamGetCaptureInfo);
  BIND(cuThreadExchangeStreamCaptureMode);
  BIND(cuGraphInstantiateWithFlags);
  BIND(cuGraphLaunch);
  BIND(cuGraphDestroy);
  BIND(cuGraphExecDestroy);
  BIND(cuUserObjectCreate);
  BIND(cuGraphRetainUserObject);
#undef BIND
#undef BIND_V2
  return api;
}

std::string describe(const Driver& api, Status status) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (api.cuGetErrorName(status, &name) != Status::Success ||
      api.cuGetErrorString(status, &text) != Status::Success) {
    return concat("error ", static_cast<int>(status));
  }
  return concat(text, " (", name, ")");
}

Driver start_driver() {
  const Driver api = bind_entry_points(open_library());
  if (const Status status = api.cuInit(0); status != Status::Success) {
    fail<BackendUnavailable>("cuda", "the NVIDIA driver did not start: ", describe(api, status));
  }
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return api;
}

}  // namespace

bool is_forked_child() { return forked.load(std::memory_order_relaxed); }

const Driver& driver() {
  if (is_forked_child()) {
    fail<BackendUnavailable>("cuda", "a forked child cannot use the GPU once its parent has; ",
                             "start the process afresh (in Python, by the \"spawn\" method)");
  }
  static const Driver api = start_driver();
  return api;
}

int driver_version() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "asking for the driver's version");
  return version;
}

void fail_with(Status status, const char* action) {
  const std::string reason = describe(driver(), status);
  if (status == Status::OutOfMemory) fail<OutOfMemory>("cuda", action, " failed: ", reason);
  fail<BackendUnavailable>("cuda", action, " failed: ", reason);
}

}  // namespace tenfuse::cuda
