// The stand-in for NVIDIA's driver: two GPUs like an A100, whose memory is the host's. Work is done
// when it is issued, or, on a stream that is being captured, kept as a graph.

#include "cuda/runtime/driver.hpp"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "blocks.hpp"
#include "compiler.hpp"

namespace tenfuse::cuda {

struct ContextTag {
  int device;
};
struct ModuleTag {
  std::string image;
};
struct EventTag {
  std::chrono::steady_clock::time_point time;
};
struct UserObjectTag {
  std::shared_ptr<void> data;
};
struct GraphTag {
  std::vector<std::function<Status()>> steps;
  std::vector<std::shared_ptr<void>> objects;
};
struct GraphExecutableTag : GraphTag {};

namespace {

constexpr Status kSuccess = Status::Success;
constexpr auto kInvalidValue = static_cast<Status>(1);
constexpr auto kInvalidImage = static_cast<Status>(200);
constexpr auto kInvalidContext = static_cast<Status>(201);
constexpr auto kInvalidHandle = static_cast<Status>(400);
constexpr auto kLaunchFailed = static_cast<Status>(719);
constexpr Status kNotSupported = Status::NotSupported;
constexpr auto kNotWhileCapturing = static_cast<Status>(900);

constexpr int kDevices = 2;
constexpr size_t kMemoryBytes = size_t{4} << 30;
constexpr size_t kAlignment = 256;
constexpr size_t kMostPoisonedBytes = size_t{16} << 20;

thread_local ContextHandle current_context = nullptr;

struct StreamState {
  ContextHandle context;
  /// The graph that it is capturing.
  GraphHandle capture = nullptr;
};

ContextHandle context_of(Stream stream) {
  return stream == nullptr ? current_context : static_cast<StreamState*>(stream)->context;
}

GraphHandle& capture_of(Stream stream) {
  static GraphHandle never = nullptr;
  return stream == nullptr ? never : static_cast<StreamState*>(stream)->capture;
}

Status issue(Stream stream, std::function<Status()> step) {
  if (capture_of(stream) == nullptr) return step();
  capture_of(stream)->steps.push_back(std::move(step));
  return kSuccess;
}

template <class T>
Status give(T* place, std::type_identity_t<T> value) {
  if (place != nullptr) *place = value;
  return kSuccess;
}

template <class T>
Status destroy(T* object) {
  delete object;
  return kSuccess;
}

Status copy(void* target, const void* source, size_t bytes, Stream stream) {
  return issue(stream, [=] {
    std::memcpy(target, source, bytes);
    return kSuccess;
  });
}

int value_of(DeviceAttribute attribute) {
  switch (attribute) {
    case DeviceAttribute::ClockKilohertz:
      return 1'410'000;
    case DeviceAttribute::MultiprocessorCount:
      return 108;
    case DeviceAttribute::MemoryClockKilohertz:
      return 1'215'000;
    case DeviceAttribute::MemoryBusBits:
      return 5120;
    case DeviceAttribute::L2Bytes:
      return 40 << 20;
    case DeviceAttribute::ComputeCapabilityMajor:
      return 8;
    case DeviceAttribute::ComputeCapabilityMinor:
      return 0;
    case DeviceAttribute::SharedBytesPerMultiprocessor:
      return emulator::kMostSharedBytes + 1024;
    case DeviceAttribute::SharedBytesPerBlockOptIn:
      break;
  }
  return emulator::kMostSharedBytes;
}

// Blocks have one axis, and a launch no attribute: those are Hopper's.
bool is_valid(const LaunchConfig& config) {
  const auto within = [](unsigned size, unsigned most) { return size >= 1 && size <= most; };
  return within(config.grid.x, INT32_MAX) && within(config.grid.y, UINT16_MAX) &&
         within(config.grid.z, UINT16_MAX) && within(config.block.x, emulator::kMostThreads) &&
         config.block.y == 1 && config.block.z == 1 && config.attribute_count == 0 &&
         config.shared_bytes <= emulator::kMostSharedBytes && current_context != nullptr;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

Status cuInit(unsigned) { return kSuccess; }
// Such a driver takes only NVRTC 12, which is the stand-in's file name.
Status cuDriverGetVersion(int* version) { return give(version, 12000); }
// The backend then reports the number.
Status cuGetErrorName() { return kInvalidValue; }
Status cuGetErrorString() { return kInvalidValue; }

Status cuDeviceGetCount(int* count) { return give(count, kDevices); }
Status cuDeviceGet(int* device, int index) {
  return index >= 0 && index < kDevices ? give(device, index) : kInvalidValue;
}
Status cuDeviceGetName(char* name, int capacity, int) {
  std::snprintf(name, capacity, "Emulator on the host's processor, for tests");
  return kSuccess;
}
Status cuDeviceGetAttribute(int* value, DeviceAttribute attribute, int) {
  return give(value, value_of(attribute));
}
Status cuDeviceTotalMem_v2(size_t* bytes, int) { return give(bytes, kMemoryBytes); }
Status cuDevicePrimaryCtxRetain(ContextHandle* context, int device) {
  static ContextTag primary[kDevices] = {{0}, {1}};
  return give(context, &primary[device]);
}
Status cuCtxGetCurrent(ContextHandle* context) { return give(context, current_context); }
Status cuCtxSetCurrent(ContextHandle context) { return give(&current_context, context); }
Status cuCtxGetDevice(int* device) {
  return current_context != nullptr ? give(device, current_context->device) : kInvalidContext;
}

// New memory reads as NaN.
Status cuMemAlloc_v2(void** address, size_t bytes) {
  if (posix_memalign(address, kAlignment, bytes) != 0) return Status::OutOfMemory;
  std::memset(*address, 0xff, std::min(bytes, kMostPoisonedBytes));
  return kSuccess;
}
Status cuMemFree_v2(void* address) {
  std::free(address);
  return kSuccess;
}
Status cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  return cuMemAlloc_v2(address, bytes);
}
Status cuPointerGetAttributes(unsigned, PointerAttribute*, void** values, const void*) {
  return give(static_cast<unsigned*>(values[0]), 0);
}
Status cuMemcpyHtoDAsync_v2(void* target, const void* source, size_t bytes, Stream stream) {
  return copy(target, source, bytes, stream);
}
Status cuMemcpyDtoHAsync_v2(void* target, const void* source, size_t bytes, Stream stream) {
  return copy(target, source, bytes, stream);
}

Status cuModuleLoadData(Module* module, const void* image) {
  return give(module, new ModuleTag{static_cast<const char*>(image)});
}
Status cuModuleUnload(Module module) {
  delete module;
  return kSuccess;
}
Status cuModuleGetFunction(const emulator::Kernel** function, Module module, const char* name) {
  const emulator::Kernel* kernel = emulator::load_kernel(module->image, name);
  return kernel != nullptr ? give(function, new emulator::Kernel(*kernel)) : kInvalidImage;
}
Status cuFuncGetAttribute(int* value, FunctionAttribute, FunctionHandle) { return give(value, 0); }
Status cuFuncSetAttribute() { return kSuccess; }
Status cuOccupancyMaxActiveClusters() { return kNotSupported; }
Status cuTensorMapEncodeTiled() { return kNotSupported; }
Status cuTensorMapEncodeIm2col() { return kNotSupported; }

Status cuLaunchKernelEx(const LaunchConfig* config, const emulator::Kernel* kernel,
                        const void* const* arguments, void**) {
  if (!is_valid(*config)) return kInvalidValue;
  if (context_of(config->stream) != current_context) return kInvalidHandle;
  // The type is for its alignment, which is the strictest of any argument's.
  std::vector<std::vector<TensorMap>> copies(kernel->parameter_count);
  for (int i = 0; i < kernel->parameter_count; ++i) {
    copies[i].resize(kernel->parameter_bytes[i] / sizeof(TensorMap) + 1);
    std::memcpy(copies[i].data(), arguments[i], kernel->parameter_bytes[i]);
  }
  return issue(config->stream, [kernel, launch = *config, copies = std::move(copies)] {
    std::vector<const void*> addresses(copies.size());
    for (size_t i = 0; i < copies.size(); ++i) addresses[i] = copies[i].data();
    return emulator::run_grid(*kernel, {launch.grid.x, launch.grid.y, launch.grid.z},
                              launch.block.x, launch.shared_bytes, addresses.data())
               ? kSuccess
               : kLaunchFailed;
  });
}

Status cuStreamCreate(Stream* stream, unsigned) {
  return give(stream, new StreamState{current_context});
}
Status cuStreamDestroy_v2(Stream stream) { return destroy(static_cast<StreamState*>(stream)); }
Status cuStreamGetCtx(Stream stream, ContextHandle* context) {
  return give(context, context_of(stream));
}
Status cuStreamSynchronize(Stream stream) {
  return capture_of(stream) == nullptr ? kSuccess : kNotWhileCapturing;
}
Status cuStreamWaitEvent() { return kSuccess; }
Status cuEventCreate(Event* event, unsigned) { return give(event, new EventTag); }
Status cuEventDestroy_v2(Event event) { return destroy(event); }
Status cuEventRecord(Event event, Stream) {
  return give(&event->time, std::chrono::steady_clock::now());
}
Status cuEventSynchronize() { return kSuccess; }
Status cuEventElapsedTime(float* milliseconds, Event start, Event end) {
  return give(milliseconds,
              std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

Status cuStreamBeginCapture_v2(Stream stream, CaptureMode) {
  if (stream == nullptr || capture_of(stream) != nullptr) return kNotWhileCapturing;
  return give(&capture_of(stream), new GraphTag);
}
Status cuStreamEndCapture(Stream stream, GraphHandle* graph) {
  return give(graph, std::exchange(capture_of(stream), nullptr));
}
Status cuStreamGetCaptureInfo_v2(Stream stream, CaptureStatus* status, uint64_t*,
                                 GraphHandle* graph, void*, size_t*) {
  give(graph, capture_of(stream));
  return give(status, capture_of(stream) != nullptr ? CaptureStatus::Active : CaptureStatus::None);
}
Status cuThreadExchangeStreamCaptureMode() { return kSuccess; }
Status cuGraphInstantiateWithFlags(GraphExecutable* executable, GraphHandle graph,
                                   unsigned long long) {
  return give(executable, new GraphExecutableTag{*graph});
}
Status cuGraphLaunch(GraphExecutable executable, Stream stream) {
  for (const std::function<Status()>& step : executable->steps) {
    if (const Status status = issue(stream, step); status != kSuccess) return status;
  }
  return kSuccess;
}
Status cuGraphDestroy(GraphHandle graph) { return destroy(graph); }
Status cuGraphExecDestroy(GraphExecutable executable) { return destroy(executable); }
Status cuUserObjectCreate(UserObject* object, void* data, void (*release)(void*), unsigned,
                          unsigned) {
  return give(object, new UserObjectTag{{data, release}});
}
// The backend always moves its one reference.
Status cuGraphRetainUserObject(GraphHandle graph, UserObject object, unsigned, unsigned) {
  graph->objects.push_back(object->data);
  return destroy(object);
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace tenfuse::cuda
