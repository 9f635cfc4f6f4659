// DLPack both ways: the versioned capsules of 1.x, and the older ones for peers that lack them.

#include "dlpack.hpp"

#include <nanobind/stl/pair.h>

#include <memory>

#include "bindings.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse::python {
namespace {

using IntPair = std::pair<int, int>;

template <class Managed>
constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
template <class Managed>
constexpr const char* kFreshName = kVersioned<Managed> ? "dltensor_versioned" : "dltensor";
template <class Managed>
constexpr const char* kUsedName = kVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

uint8_t type_code(DType dtype) {
  switch (dtype) {
    case DType::Float64:
    case DType::Float32:
    case DType::Float16:
      return kDLFloat;
    case DType::BFloat16:
      return kDLBfloat;
    case DType::Float8E4M3FN:
      return kDLFloat8_e4m3fn;
    case DType::Float8E5M2:
      return kDLFloat8_e5m2;
    case DType::Int64:
    case DType::Int32:
    case DType::Int8:
      return kDLInt;
    case DType::UInt8:
      return kDLUInt;
    case DType::Bool:
      break;
  }
  return kDLBool;
}

IntPair dlpack_device(Device device) {
  switch (device.type()) {
    case DeviceType::Cpu:
      return {kDLCPU, 0};
    case DeviceType::Cuda:
      return {kDLCUDA, device.index()};
    case DeviceType::WebGpu:
    case DeviceType::Metal:
      return {kDLWebGPU, device.index()};
    case DeviceType::Custom:
      break;
  }
  return {kDLExtDev, device.index()};
}

/// Nothing for a device whose memory has no addresses that tenfuse can use.
std::optional<Device> addressable_device(IntPair device) {
  if (device.first == kDLCPU || device.first == kDLCUDAHost) return Device();
  if (device.first == kDLCUDA || device.first == kDLCUDAManaged) {
    return Device(DeviceType::Cuda, device.second);
  }
  return std::nullopt;
}

/// What a capsule points to. It holds no Python object, so any thread may delete it.
template <class Managed>
struct Export {
  Tensor tensor;
  Shape shape = tensor.shape();
  Strides strides = tensor.strides();
  Managed managed{};
};

template <class Managed>
nb::object capsule_of(const Tensor& x, bool copied) {
  auto exported = std::make_unique<Export<Managed>>(Export<Managed>{.tensor = x});
  const auto [device_type, device_index] = dlpack_device(x.device());
  Managed& managed = exported->managed;
  managed.dl_tensor = {
      .data = x.size() == 0 ? nullptr : x.data(),
      .device = {static_cast<DLDeviceType>(device_type), device_index},
      .ndim = static_cast<int32_t>(x.ndim()),
      .dtype = {type_code(x.dtype()), static_cast<uint8_t>(8 * itemsize(x.dtype())), 1},
      .shape = exported->shape.begin(),
      .strides = exported->strides.begin(),
      .byte_offset = 0};
  managed.manager_ctx = exported.get();
  managed.deleter = [](Managed* self) { delete static_cast<Export<Managed>*>(self->manager_ctx); };
  if constexpr (kVersioned<Managed>) {
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed.flags = (x.storage()->read_only() ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) |
                    (copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0);
  }
  PyObject* capsule = PyCapsule_New(&managed, kFreshName<Managed>, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kFreshName<Managed>) == 0) return;  // A consumer owns it now.
    const nb::error_scope pending_error;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, kFreshName<Managed>));
    unused->deleter(unused);
  });
  if (capsule == nullptr) throw nb::python_error();
  static_cast<void>(exported.release());
  return nb::steal(capsule);
}

/// Makes the consumer's stream wait for ours. DLPack writes the default stream as None or 1, and
/// asks for no ordering with -1.
void hand_over(Device device, std::optional<int64_t> stream) {
  if (device.type() != DeviceType::Cuda || stream == -1) return;
  if (stream.value_or(1) < 0) throw InvalidArgument("__dlpack__: a stream is -1 or positive");
  void* consumer = stream.value_or(1) == 1 ? nullptr : reinterpret_cast<void*>(*stream);
  void* producer = current_context().stream;
  if (producer != consumer) backend_for(device).order_streams(producer, consumer);
}

bool runs_backwards(const Tensor& x) {
  for (const int64_t stride : x.strides()) {
    if (stride < 0) return true;
  }
  return false;
}

nb::object export_tensor(Tensor x, std::optional<int64_t> stream,
                         std::optional<IntPair> max_version, std::optional<IntPair> dl_device,
                         std::optional<bool> copy) {
  const auto device = addressable_device(dl_device.value_or(dlpack_device(x.device())));
  if (!device) throw nb::buffer_error("__dlpack__: only CPU and CUDA memory; use to(\"cpu\")");
  const bool versioned = max_version && max_version->first >= 1;
  const bool moves = *device != x.device();
  // An old capsule cannot say that its memory is read-only.
  const bool must_copy = moves || (!versioned && x.storage()->read_only());
  if (must_copy && copy == false) throw nb::buffer_error("__dlpack__: this export needs a copy");
  // PyTorch ends the process on a negative stride, so one is passed only to who forbids a copy.
  const bool copies = copy.value_or(must_copy || runs_backwards(x));
  without_gil([&] {
    x = x.detach().to(*device);
    if (copies && !moves) x = clone(x);
    hand_over(*device, stream);
  });
  return versioned ? capsule_of<DLManagedTensorVersioned>(x, copies)
                   : capsule_of<DLManagedTensor>(x, copies);
}

DType dtype_in(DLDataType type) {
  if (const std::optional<DType> dtype = dtype_of(type)) return *dtype;
  throw DTypeMismatch("from_dlpack: tenfuse has no dtype of DLPack code " +
                      std::to_string(type.code) + " and " + std::to_string(type.bits) +
                      " bits; convert to float32, int32 or another of its dtypes first");
}

Tensor view_of(const DLTensor& source, std::shared_ptr<void> owner, bool read_only,
               std::optional<DType> reinterpreted) {
  const auto device = addressable_device({source.device.device_type, source.device.device_id});
  if (!device) throw InvalidArgument("from_dlpack: only CPU and CUDA memory can be shared");
  if (source.ndim < 0 || source.ndim > kMaxRank) {
    throw InvalidArgument("from_dlpack: " + std::to_string(source.ndim) + " axes; the most is " +
                          std::to_string(kMaxRank));
  }
  const DType dtype = reinterpreted ? *reinterpreted : dtype_in(source.dtype);
  if (8 * itemsize(dtype) != source.dtype.bits) {
    throw DTypeMismatch("from_dlpack: the elements are not of the dtype's size");
  }
  const auto axes = [&](const int64_t* values) { return Shape(std::span(values, source.ndim)); };
  const Shape shape = axes(source.shape);
  if (shape.numel() == 0) return empty(shape, {.dtype = dtype, .device = *device});
  if (source.data == nullptr) throw InvalidArgument("from_dlpack: the producer has no memory");
  std::byte* first = static_cast<std::byte*>(source.data) + source.byte_offset;
  if (reinterpret_cast<uintptr_t>(first) % itemsize(dtype) != 0) {
    throw InvalidArgument("from_dlpack: the elements are not aligned; asarray copies them");
  }
  const Strides strides = source.strides ? axes(source.strides) : contiguous_strides(shape);
  return from_memory(first, dtype, shape, strides, *device, std::move(owner), read_only);
}

template <class Managed>
Tensor consume(nb::handle capsule, std::optional<DType> reinterpreted) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kFreshName<Managed>));
  PyCapsule_SetName(capsule.ptr(), kUsedName<Managed>);
  std::shared_ptr<void> owner(managed, [](Managed* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
  bool read_only = false;
  if constexpr (kVersioned<Managed>) {
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      throw InvalidArgument("from_dlpack: the capsule is of DLPack " +
                            std::to_string(managed->version.major) + ", and tenfuse reads 1.x");
    }
    read_only = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  }
  return view_of(managed->dl_tensor, std::move(owner), read_only, reinterpreted);
}

Tensor import_capsule(nb::handle capsule, Given<std::optional<DType>> dtype) {
  const auto reinterpreted = dtype.as("from_dlpack");
  if (PyCapsule_IsValid(capsule.ptr(), kFreshName<DLManagedTensorVersioned>) != 0) {
    return consume<DLManagedTensorVersioned>(capsule, reinterpreted);
  }
  if (PyCapsule_IsValid(capsule.ptr(), kFreshName<DLManagedTensor>) != 0) {
    return consume<DLManagedTensor>(capsule, reinterpreted);
  }
  if (PyCapsule_CheckExact(capsule.ptr())) {
    throw InvalidArgument("from_dlpack: this capsule has been used already, or is not DLPack's");
  }
  wrong_type("from_dlpack", "an array with __dlpack__ (for other values, use asarray)", capsule);
}

/// Whether a capsule that is not yet used says that its memory is a copy, which may be written.
bool holds_own_copy(nb::handle capsule) {
  constexpr const char* kName = kFreshName<DLManagedTensorVersioned>;
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return false;
  const auto* managed =
      static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return managed->version.major == DLPACK_MAJOR_VERSION &&
         (managed->flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0 &&
         (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0;
}

}  // namespace

std::optional<DType> dtype_of(DLDataType type) {
  for (const DType dtype : kAllDTypes) {
    if (type.lanes == 1 && type.code == type_code(dtype) && type.bits == 8 * itemsize(dtype)) {
      return dtype;
    }
  }
  return std::nullopt;
}

void bind_dlpack(nb::module_& module, nb::class_<Tensor>& tensor) {
  tensor
      .def(
          "__dlpack__", &export_tensor, nb::kw_only(), "stream"_a = nb::none(),
          "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none(),
          nb::sig("def __dlpack__(self, *, stream: int | None = None, max_version: tuple[int, int] "
                  "| None = None, dl_device: tuple[int, int] | None = None, copy: bool | None = "
                  "None) -> typing.Any"),
          "A DLPack capsule of the same memory, ready for use on the consumer's `stream`. A view\n"
          "with a negative stride is copied, unless `copy` is False.")
      .def("__dlpack_device__", [](const Tensor& x) { return dlpack_device(x.device()); });
  module.def("_holds_own_copy", &holds_own_copy, "capsule"_a.none());
  module.def("_from_capsule", &import_capsule, "capsule"_a.none(), "dtype"_a = nb::none());
}

}  // namespace tenfuse::python
