#pragma once

// The part of NVIDIA's driver API that the backend uses, declared here so that building needs no
// toolkit. Values and layouts are the driver's stable ABI.

#include <array>
#include <cstddef>
#include <cstdint>

#include "platform/shared_library.hpp"

namespace tenfuse::cuda {

using ContextHandle = struct ContextTag*;
using Module = struct ModuleTag*;
using FunctionHandle = struct FunctionTag*;
using Event = struct EventTag*;
using GraphHandle = struct GraphTag*;
using GraphExecutable = struct GraphExecutableTag*;
using UserObject = struct UserObjectTag*;
/// As in `ExecutionContext`: null is the legacy default stream.
using Stream = void*;

enum class Status : int { Success = 0, OutOfMemory = 2, NotSupported = 801 };

enum class DeviceAttribute : int {
  ClockKilohertz = 13,
  MultiprocessorCount = 16,
  MemoryClockKilohertz = 36,
  MemoryBusBits = 37,
  L2Bytes = 38,
  ComputeCapabilityMajor = 75,
  ComputeCapabilityMinor = 76,
  SharedBytesPerMultiprocessor = 81,
  SharedBytesPerBlockOptIn = 97,
};

enum class FunctionAttribute : int { StaticSharedBytes = 1, MaxDynamicSharedBytes = 8 };

enum class PointerAttribute : int { MemoryType = 2 };

enum class CaptureMode : int { Global, ThreadLocal, Relaxed };
enum class CaptureStatus : int { None, Active, Invalidated };

inline constexpr uintptr_t kStreamPerThread = 2;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kHostAllocPortable = 1;
inline constexpr unsigned kHostAllocDeviceMap = 2;
inline constexpr unsigned kUserObjectNoDestructorSync = 1;
inline constexpr unsigned kUserObjectMove = 1;

struct Dim3 {
  unsigned x = 1;
  unsigned y = 1;
  unsigned z = 1;
};

struct LaunchAttribute {
  enum class Id : int { ClusterDimension = 4, ProgrammaticStreamSerialization = 6 };
  Id id;
  alignas(8) std::array<unsigned, 16> value;
};

struct LaunchConfig {
  Dim3 grid{};
  Dim3 block{};
  unsigned shared_bytes = 0;
  Stream stream = nullptr;
  LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

/// What the tensor memory accelerator knows of a tensor.
struct alignas(64) TensorMap {
  std::array<uint64_t, 16> opaque;

  enum class Type : int { UInt8, UInt16, UInt32, TFloat32 = 11 };
  enum class Interleave : int { None };
  enum class Swizzle : int { None, Bytes32, Bytes64, Bytes128 };
  enum class L2Promotion : int { None, Bytes64, Bytes128, Bytes256 };
  enum class Fill : int { Zero };
};

#define ENTRY(name, ...) TENFUSE_ENTRY_POINT(#name, name, Status(__VA_ARGS__))
#define ENTRY_V2(name, ...) TENFUSE_ENTRY_POINT(#name "_v2", name, Status(__VA_ARGS__))

/// The driver's entry points under their own names. Device addresses are `void*`.
struct Driver {
  platform::EntryPoints entry_points;

  ENTRY(cuInit, unsigned flags);
  ENTRY(cuDriverGetVersion, int* version);
  ENTRY(cuGetErrorName, Status status, const char** name);
  ENTRY(cuGetErrorString, Status status, const char** text);

  ENTRY(cuDeviceGetCount, int* count);
  ENTRY(cuDeviceGet, int* device, int index);
  ENTRY(cuDeviceGetName, char* name, int capacity, int device);
  ENTRY(cuDeviceGetAttribute, int* value, DeviceAttribute attribute, int device);
  ENTRY_V2(cuDeviceTotalMem, size_t* bytes, int device);
  ENTRY(cuDevicePrimaryCtxRetain, ContextHandle* context, int device);
  ENTRY(cuCtxGetCurrent, ContextHandle* context);
  ENTRY(cuCtxSetCurrent, ContextHandle context);
  ENTRY(cuCtxGetDevice, int* device);

  ENTRY_V2(cuMemAlloc, void** address, size_t bytes);
  ENTRY_V2(cuMemFree, void* address);
  ENTRY(cuPointerGetAttributes, unsigned count, PointerAttribute* attributes, void** values,
        const void* address);
  ENTRY(cuMemHostAlloc, void** address, size_t bytes, unsigned flags);
  ENTRY_V2(cuMemcpyHtoDAsync, void* target, const void* source, size_t bytes, Stream stream);
  ENTRY_V2(cuMemcpyDtoHAsync, void* target, const void* source, size_t bytes, Stream stream);

  ENTRY(cuModuleLoadData, Module* module, const void* image);
  ENTRY(cuModuleUnload, Module module);
  ENTRY(cuModuleGetFunction, FunctionHandle* function, Module module, const char* name);
  ENTRY(cuFuncGetAttribute, int* value, FunctionAttribute attribute, FunctionHandle function);
  ENTRY(cuFuncSetAttribute, FunctionHandle function, FunctionAttribute attribute, int value);
  ENTRY(cuOccupancyMaxActiveClusters, int* clusters, FunctionHandle function,
        const LaunchConfig* config);
  ENTRY(cuLaunchKernelEx, const LaunchConfig* config, FunctionHandle function,
        const void* const* arguments, void** extra);
  ENTRY(cuTensorMapEncodeTiled, TensorMap* map, TensorMap::Type type, uint32_t rank, void* address,
        const uint64_t* sizes, const uint64_t* byte_strides, const uint32_t* box,
        const uint32_t* element_strides, TensorMap::Interleave interleave,
        TensorMap::Swizzle swizzle, TensorMap::L2Promotion promotion, TensorMap::Fill fill);
  ENTRY(cuTensorMapEncodeIm2col, TensorMap* map, TensorMap::Type type, uint32_t rank, void* address,
        const uint64_t* sizes, const uint64_t* byte_strides, const int* lower_corner,
        const int* upper_corner, uint32_t channels, uint32_t pixels,
        const uint32_t* element_strides, TensorMap::Interleave interleave,
        TensorMap::Swizzle swizzle, TensorMap::L2Promotion promotion, TensorMap::Fill fill);

  ENTRY(cuStreamCreate, Stream* stream, unsigned flags);
  ENTRY_V2(cuStreamDestroy, Stream stream);
  ENTRY(cuStreamGetCtx, Stream stream, ContextHandle* context);
  ENTRY(cuStreamSynchronize, Stream stream);
  ENTRY(cuStreamWaitEvent, Stream stream, Event event, unsigned flags);
  ENTRY(cuEventCreate, Event* event, unsigned flags);
  ENTRY_V2(cuEventDestroy, Event event);
  ENTRY(cuEventRecord, Event event, Stream stream);
  ENTRY(cuEventSynchronize, Event event);
  ENTRY(cuEventElapsedTime, float* milliseconds, Event start, Event end);

  ENTRY_V2(cuStreamBeginCapture, Stream stream, CaptureMode mode);
  ENTRY(cuStreamEndCapture, Stream stream, GraphHandle* graph);
  ENTRY_V2(cuStreamGetCaptureInfo, Stream stream, CaptureStatus* status, uint64_t* id,
           GraphHandle* graph, void* dependencies, size_t* dependency_count);
  ENTRY(cuThreadExchangeStreamCaptureMode, CaptureMode* mode);
  ENTRY(cuGraphInstantiateWithFlags, GraphExecutable* executable, GraphHandle graph,
        unsigned long long flags);
  ENTRY(cuGraphLaunch, GraphExecutable executable, Stream stream);
  ENTRY(cuGraphDestroy, GraphHandle graph);
  ENTRY(cuGraphExecDestroy, GraphExecutable executable);
  ENTRY(cuUserObjectCreate, UserObject* object, void* data, void (*destroy)(void* data),
        unsigned references, unsigned flags);
  ENTRY(cuGraphRetainUserObject, GraphHandle graph, UserObject object, unsigned references,
        unsigned flags);
};

#undef ENTRY
#undef ENTRY_V2

/// Opens and initialises the driver on first use. Throws BackendUnavailable with what to install,
/// and in the child of a process that had started it.
const Driver& driver();

/// 1000 times the major CUDA version that the driver serves, plus 10 times the minor.
int driver_version();

/// Whether this process was forked from one that had started the driver.
bool is_forked_child();

/// Throws OutOfMemory or BackendUnavailable, with `action` and the driver's reason.
[[noreturn]] void fail_with(Status status, const char* action);

inline void check(Status status, const char* action) {
  if (status != Status::Success) fail_with(status, action);
}

}  // namespace tenfuse::cuda
