#include "torch_api.hpp"

#include <cstdlib>

#include "dlpack.hpp"
#include "tenfuse/error.hpp"

namespace tenfuse::python::torch {
namespace {

constexpr const char* kBridge = "tenfuse.torch";

nb::str interned(const char* text) { return nb::steal<nb::str>(PyUnicode_InternFromString(text)); }

const DLPackExchangeAPI* exchange_api_of(nb::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  const bool serves = api->header.version.major == DLPACK_MAJOR_VERSION &&
                      api->dltensor_from_py_object_no_sync != nullptr;
  return serves ? api : nullptr;
}

/// PyTorch's objects and the names of its methods, looked up once: a call costs microseconds.
struct Names {
  Names() {
    for (const DType each : kAllDTypes) dtypes.push_back(module.attr(name(each).data()));
  }

  nb::handle dtype_object(DType own) const { return dtypes[static_cast<size_t>(own)]; }

  nb::module_ module = nb::module_::import_("torch");
  nb::object tensor_type = module.attr("Tensor");
  nb::object parameter_type = module.attr("nn").attr("Parameter");
  const DLPackExchangeAPI* exchange = exchange_api_of(tensor_type);
  /// Missing from a build without CUDA.
  nb::object current_stream = nb::getattr(module.attr("_C"), "_cuda_getCurrentRawStream", {});
  nb::object current_device = nb::getattr(module.attr("_C"), "_cuda_getDevice", {});
  nb::object matmul_settings = module.attr("backends").attr("cuda").attr("matmul");
  /// What Inductor's code calls. These go round the dispatcher, and so the deterministic mode does
  /// not fill with NaN the memory that a kernel is about to write.
  nb::object direct = module.attr("_C").attr("_dynamo").attr("guards");
  nb::object empty_on_cpu = direct.attr("_empty_strided_cpu");
  nb::object empty_on_cuda = direct.attr("_empty_strided_cuda");
  nb::object reinterpret = direct.attr("_reinterpret_tensor");
  std::vector<nb::object> dtypes;
  nb::str data_ptr = interned("data_ptr");
  nb::str dtype = interned("dtype");
  nb::str get_device = interned("get_device");
  nb::str is_cpu = interned("is_cpu");
  nb::str is_cuda = interned("is_cuda");
  nb::str is_meta = interned("is_meta");
  nb::str is_neg = interned("is_neg");
  nb::str shape = interned("shape");
  nb::str stride = interned("stride");
  nb::str view = interned("view");
};

const Names& names() {
  // Never destroyed, and not a guarded static: an import lets other threads run.
  static const Names* instance = nullptr;
  if (instance == nullptr) {
    const auto* made = new Names();
    if (instance == nullptr) instance = made;
  }
  return *instance;
}

Device device_of(nb::handle tensor) {
  if (tensor.attr(names().is_cuda).ptr() == Py_True) {
    return {DeviceType::Cuda, nb::cast<int>(tensor.attr(names().get_device)())};
  }
  if (tensor.attr(names().is_cpu).ptr() == Py_True) return {};
  throw DeviceMismatch(std::string("tenfuse.torch: a tensor is on ") +
                       nb::str(tensor.attr("device")).c_str() + "; move it to the CPU or CUDA");
}

DType dtype_of_tensor(nb::handle tensor) {
  const nb::object dtype = tensor.attr(names().dtype);
  for (const DType each : kAllDTypes) {
    if (dtype.is(names().dtype_object(each))) return each;
  }
  throw DTypeMismatch(std::string("tenfuse.torch: tenfuse has no ") + nb::str(dtype).c_str() +
                      "; convert the tensor to float32 or another of its dtypes");
}

/// A view of a storage that has been resized to nothing has its offset for an address.
bool is_view_of_nothing(nb::handle tensor, const void* data, DType dtype) {
  const auto address = reinterpret_cast<intptr_t>(data);
  return address < intptr_t{1} << 40 &&
         address == nb::cast<int64_t>(tensor.attr("storage_offset")()) * itemsize(dtype);
}

Layout layout_by_attributes(nb::handle tensor) {
  Layout layout{.dtype = dtype_of_tensor(tensor),
                .device = device_of(tensor),
                .shape = convert<Shape>(kBridge, tensor.attr(names().shape)),
                .strides = {}};
  if (layout.shape.numel() != 0) layout.data = address_of(tensor);
  if (is_view_of_nothing(tensor, layout.data, layout.dtype)) layout.data = nullptr;
  if (layout.data != nullptr)
    layout.strides = convert<Strides>(kBridge, tensor.attr(names().stride)());
  return layout;
}

}  // namespace

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject*>(names().tensor_type.ptr()));
}

bool is_stock_tensor(nb::handle object) {
  return object.type().is(names().tensor_type) || object.type().is(names().parameter_type);
}

bool is_meta(nb::handle tensor) { return tensor.attr(names().is_meta).ptr() == Py_True; }

std::optional<Layout> exchanged_layout(nb::handle tensor) {
  if (names().exchange == nullptr || !is_stock_tensor(tensor)) return std::nullopt;
  DLTensor source{};
  if (names().exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &source) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = dtype_of(source.dtype);
  const bool is_cuda = source.device.device_type == kDLCUDA;
  if (!dtype || !(is_cuda || source.device.device_type == kDLCPU) || source.ndim > kMaxRank ||
      source.data == nullptr || source.strides == nullptr) {
    return std::nullopt;
  }
  std::byte* data = static_cast<std::byte*>(source.data) + source.byte_offset;
  if (is_view_of_nothing(tensor, data, *dtype)) return std::nullopt;
  return Layout{.data = data,
                .dtype = *dtype,
                .device = is_cuda ? Device(DeviceType::Cuda, source.device.device_id) : Device(),
                .shape = Shape(std::span<const int64_t>(source.shape, source.ndim)),
                .strides = Strides(std::span<const int64_t>(source.strides, source.ndim))};
}

Layout layout_of(nb::object& tensor) {
  if (tensor.attr(names().is_neg)().ptr() == Py_True) tensor = tensor.attr("resolve_neg")();
  if (const std::optional<Layout> layout = exchanged_layout(tensor)) return *layout;
  const Layout layout = layout_by_attributes(tensor);
  if (layout.data != nullptr || layout.shape.numel() == 0) return layout;
  // Autograd gives such a tensor, which has no memory, for a gradient that it knows to be zero.
  if (tensor.attr("_is_zerotensor")().ptr() != Py_True)
    throw InvalidArgument("tenfuse.torch: a tensor's memory has been freed");
  tensor = names().module.attr("zeros")(layout.shape, "dtype"_a = tensor.attr(names().dtype),
                                        "device"_a = tensor.attr("device"));
  return layout_by_attributes(tensor);
}

void* current_stream(Device device) {
  if (device.is_cpu()) return nullptr;
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(names().current_stream(device.index())));
}

bool allows_tf32() {
  return nb::cast<std::string>(names().matmul_settings.attr("fp32_precision")) == "tf32";
}

void increment_version(nb::handle tensor) {
  names().module.attr("autograd").attr("graph").attr("increment_version")(tensor);
}

Factory::Factory(Device device) : device_(device) {
  if (device.is_cpu()) {
    empty_strided_ = names().empty_on_cpu;
  } else if (nb::cast<int>(names().current_device()) == device.index()) {
    empty_strided_ = names().empty_on_cuda;
  }
}

nb::object Factory::empty(const Shape& shape, DType dtype) const {
  const nb::handle type = names().dtype_object(dtype);
  if (empty_strided_ && shape.numel() != 0)
    return empty_strided_(shape, contiguous_strides(shape), type);
  return names().module.attr("empty")(shape, "dtype"_a = type, "device"_a = to_string(device_));
}

void* address_of(nb::handle tensor) {
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr(names().data_ptr)()));
}

nb::object reinterpreted(nb::handle flat, DType flat_dtype, const Tensor& x) {
  Strides strides = x.is_contiguous() ? contiguous_strides(x.shape()) : x.strides();
  for (int64_t& stride : strides) stride = std::abs(stride);  // Only an axis of size 1 changes.
  const nb::object typed = flat_dtype == x.dtype()
                               ? nb::borrow(flat)
                               : flat.attr(names().view)(names().dtype_object(x.dtype()));
  return names().reinterpret(typed, x.shape(), strides, 0);
}

}  // namespace tenfuse::python::torch
