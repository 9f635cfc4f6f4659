// Runs tenfuse's functions on PyTorch's tensors, stream and memory. It knows PyTorch only through
// Python calls, so one build serves every version of it.

#include <cstdlib>
#include <unordered_map>

#include "bindings.hpp"
#include "host_cpu.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse::python {
namespace {

constexpr const char* kBridge = "tenfuse.torch";

/// PyTorch's objects and the names of its methods, looked up once: a call costs microseconds.
struct Torch {
  static nb::str interned(const char* text) {
    return nb::steal<nb::str>(PyUnicode_InternFromString(text));
  }

  Torch() {
    for (const DType each : kAllDTypes) dtypes.push_back(module.attr(name(each).data()));
  }

  nb::module_ module = nb::module_::import_("torch");
  nb::object tensor_type = module.attr("Tensor");
  /// Missing from a build without CUDA.
  nb::object current_stream = nb::getattr(module.attr("_C"), "_cuda_getCurrentRawStream", {});
  nb::object matmul_settings = module.attr("backends").attr("cuda").attr("matmul");
  std::vector<nb::object> dtypes;
  nb::str as_strided = interned("as_strided_");
  nb::str data_ptr = interned("data_ptr");
  nb::str dtype = interned("dtype");
  nb::str get_device = interned("get_device");
  nb::str is_cpu = interned("is_cpu");
  nb::str is_cuda = interned("is_cuda");
  nb::str is_neg = interned("is_neg");
  nb::str new_empty = interned("new_empty");
  nb::str shape = interned("shape");
  nb::str stride = interned("stride");

  /// The flat tensor behind each allocation that the library holds and no result has taken over.
  /// The GIL guards it.
  std::unordered_map<void*, nb::handle> allocations;
};

Torch& torch() {
  // Never destroyed, and not a guarded static: an import lets other threads run.
  static Torch* instance = nullptr;
  if (instance == nullptr) {
    auto* made = new Torch();
    if (instance == nullptr) instance = made;
  }
  return *instance;
}

bool is_torch_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject*>(torch().tensor_type.ptr()));
}

void* address_of(nb::handle tensor) {
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr(torch().data_ptr)()));
}

Device device_of(nb::handle tensor) {
  if (tensor.attr(torch().is_cuda).ptr() == Py_True) {
    return {DeviceType::Cuda, nb::cast<int>(tensor.attr(torch().get_device)())};
  }
  if (tensor.attr(torch().is_cpu).ptr() == Py_True) return {};
  throw DeviceMismatch(std::string("tenfuse.torch: a tensor is on ") +
                       nb::str(tensor.attr("device")).c_str() + "; move it to the CPU or CUDA");
}

DType dtype_of_tensor(nb::handle tensor) {
  const nb::object dtype = tensor.attr(torch().dtype);
  for (const DType each : kAllDTypes) {
    if (dtype.is(torch().dtypes[static_cast<size_t>(each)])) return each;
  }
  throw DTypeMismatch(std::string("tenfuse.torch: tenfuse has no ") + nb::str(dtype).c_str() +
                      "; convert the tensor to float32 or another of its dtypes");
}

bool allows_tf32() {
  return nb::cast<std::string>(torch().matmul_settings.attr("fp32_precision")) == "tf32";
}

/// Whether the elements fill their memory, in any order of the axes.
bool is_dense(const Tensor& x) {
  int64_t span = 1;
  for (int64_t axis = 0; axis < x.ndim(); ++axis) {
    if (x.shape()[axis] > 1 && x.strides()[axis] <= 0) return false;
    span += (x.shape()[axis] - 1) * x.strides()[axis];
  }
  return span == x.size();
}

/// Holds `object` for the library, which may let go of it on any thread.
std::shared_ptr<void> holding(nb::object object, void* address) {
  return {address, [raw = object.release()](void* held) {
            const nb::gil_scoped_acquire gil;
            if (!gil.is_valid()) return;  // The interpreter is ending.
            const auto entry = torch().allocations.find(held);
            if (entry != torch().allocations.end() && entry->second.is(raw)) {
              torch().allocations.erase(entry);
            }
            raw.dec_ref();
          }};
}

/// One call: borrows its arguments, allocates beside the first of them, and hands results over.
class Call {
 public:
  /// `object`, with tenfuse's tensors for PyTorch's, also within tuples and lists.
  nb::object borrow(nb::handle object) {
    if (is_torch_tensor(object)) return nb::cast(view_of(nb::borrow(object)));
    return for_each(object, &Call::borrow);
  }

  /// The reverse.
  nb::object hand_over(nb::handle object) {
    if (const Tensor* tensor = tensor_in(object)) return take(*tensor);
    return for_each(object, &Call::hand_over);
  }

  /// Tells PyTorch of each argument that was written, so that a backward that saved it raises.
  void report_writes() const {
    for (const auto& [tensor, storage] : borrowed_) {
      if (storage->version() != 0)
        torch().module.attr("autograd").attr("graph").attr("increment_version")(tensor);
    }
  }

  ExecutionContext context() const {
    if (!first_) throw nb::type_error("tenfuse.torch: no argument is a torch.Tensor");
    const uintptr_t stream =
        device_.is_cpu() ? 0 : nb::cast<uintptr_t>(torch().current_stream(device_.index()));
    return {.stream = reinterpret_cast<void*>(stream),
            .allocate = [this](Device device, int64_t bytes) { return allocate(device, bytes); },
            .allow_tf32 = !device_.is_cpu() && dtype_ == DType::Float32 && allows_tf32(),
            .run_on_threads = openmp_threads()};
  }

 private:
  nb::object for_each(nb::handle object, nb::object (Call::*convert_item)(nb::handle)) {
    if (!PyTuple_CheckExact(object.ptr()) && !PyList_CheckExact(object.ptr())) {
      return nb::borrow(object);
    }
    if (++depth_ > kMaxDepth) throw InvalidArgument("tenfuse.torch: lists are nested too deeply");
    nb::list items;
    for (nb::handle item : object) items.append((this->*convert_item)(item));
    --depth_;
    return PyList_CheckExact(object.ptr()) ? nb::object(items) : nb::object(nb::tuple(items));
  }

  Tensor view_of(nb::object tensor) {
    if (tensor.attr(torch().is_neg)().ptr() == Py_True) tensor = tensor.attr("resolve_neg")();
    const Device device = device_of(tensor);
    const DType dtype = dtype_of_tensor(tensor);
    const auto shape = convert<Shape>(kBridge, tensor.attr(torch().shape));
    void* address = shape.numel() == 0 ? nullptr : address_of(tensor);
    // Autograd gives such a tensor, which has no memory, for a gradient that it knows to be zero.
    if (address == nullptr && tensor.attr("_is_zerotensor")().ptr() == Py_True)
      return view_of(torch().module.attr("zeros")(shape, "dtype"_a = tensor.attr(torch().dtype),
                                                  "device"_a = tensor.attr("device")));
    if (!first_ || (device_.is_cpu() && !device.is_cpu())) {
      first_ = tensor;
      device_ = device;
      dtype_ = dtype;
    }
    if (shape.numel() == 0) return empty(shape, {.dtype = dtype, .device = device});
    if (address == nullptr)
      throw InvalidArgument("tenfuse.torch: a tensor's memory has been freed");
    const auto strides = convert<Strides>(kBridge, tensor.attr(torch().stride)());
    Tensor view = from_memory(address, dtype, shape, strides, device, holding(tensor, nullptr));
    borrowed_.emplace_back(tensor, view.storage());
    return view;
  }

  /// The dtype is a guess, which spares most results a second tensor.
  Buffer allocate(Device device, int64_t bytes) const {
    if (device != device_) return backend_for(device).allocate(bytes);
    const nb::gil_scoped_acquire gil;
    nb::object flat = first_.attr(torch().new_empty)((bytes - 1) / itemsize(dtype_) + 1);
    void* address = address_of(flat);
    if (device.is_cpu()) advise_huge_pages(address, bytes);
    torch().allocations[address] = flat;
    return holding(std::move(flat), address);
  }

  /// A result is an ordinary tensor that owns its memory: no view, and no foreign deleter, with
  /// which PyTorch would refuse in-place ops and ignore `record_stream`.
  nb::object take(Tensor x) {
    if (x.device() != device_) throw DeviceMismatch("tenfuse.torch: a result changed its device");
    const nb::handle dtype = torch().dtypes[static_cast<size_t>(x.dtype())];
    if (x.size() == 0) return first_.attr(torch().new_empty)(x.shape(), "dtype"_a = dtype);
    if (!is_dense(x) || x.byte_offset() != 0 || !torch().allocations.contains(x.data())) {
      x = without_gil([&] { return clone(x.detach()); });
    }
    const nb::handle flat = torch().allocations.extract(x.data()).mapped();
    Strides strides = x.is_contiguous() ? contiguous_strides(x.shape()) : x.strides();
    for (int64_t& stride : strides) stride = std::abs(stride);  // Only an axis of size 1 changes.
    if (dtype_of_tensor(flat) == x.dtype())
      return flat.attr(torch().as_strided)(x.shape(), strides);
    return first_.attr(torch().new_empty)(0, "dtype"_a = dtype)
        .attr("set_")(flat.attr("untyped_storage")(), 0, x.shape(), strides);
  }

  static constexpr int kMaxDepth = 8;
  /// Each storage holds its tensor.
  std::vector<std::pair<nb::handle, std::shared_ptr<Storage>>> borrowed_;
  nb::object first_;
  Device device_;
  DType dtype_ = DType::Float32;
  int depth_ = 0;
};

nb::object run(const nb::callable& function, const nb::args& arguments) {
  Call call;
  const nb::object borrowed = call.borrow(arguments);
  const ScopedContext context(call.context());
  const nb::object results = nb::steal(PyObject_CallObject(function.ptr(), borrowed.ptr()));
  if (!results) throw nb::python_error();
  call.report_writes();
  return call.hand_over(results);
}

}  // namespace

void bind_torch_bridge(nb::module_& module) {
  module.def("_find_openmp", [](Given<Path> library) { find_openmp(library.as(kBridge).text); });
  module.def("_run_on_torch", &run,
             nb::sig("def _run_on_torch(function: collections.abc.Callable[..., typing.Any], /, "
                     "*arguments: typing.Any) -> typing.Any"));
}

}  // namespace tenfuse::python
