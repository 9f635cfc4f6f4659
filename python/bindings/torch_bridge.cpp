#include "torch_bridge.hpp"

#include <algorithm>
#include <unordered_map>

#include "bindings.hpp"
#include "host_cpu.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse::python {
namespace {

constexpr int kMaxDepth = 8;

struct Allocation {
  nb::handle flat;
  DType dtype;
  int64_t bytes;
};

/// Those that the library holds and no result has taken over, by address. The GIL guards it.
std::unordered_map<void*, Allocation>& allocations() {
  static auto* const all = new std::unordered_map<void*, Allocation>();
  return *all;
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

bool can_take_over(const Tensor& x) {
  if (!is_dense(x) || x.byte_offset() != 0) return false;
  const auto entry = allocations().find(x.data());
  return entry != allocations().end() && entry->second.bytes % itemsize(x.dtype()) == 0;
}

/// Holds `object` for the library, which may let go of it on any thread.
std::shared_ptr<void> holding(nb::object object, void* address) {
  return {address, [raw = object.release()](void* held) {
            const nb::gil_scoped_acquire gil;
            if (!gil.is_valid()) return;  // The interpreter is ending.
            const auto entry = allocations().find(held);
            if (entry != allocations().end() && entry->second.flat.is(raw))
              allocations().erase(entry);
            raw.dec_ref();
          }};
}

/// `object`, with `change` applied to all that is no tuple or list, also within those.
template <class Change>
nb::object mapped(nb::handle object, const Change& change, int depth = 0) {
  const bool is_list = PyList_CheckExact(object.ptr());
  if (!is_list && !PyTuple_CheckExact(object.ptr())) return change(object);
  if (depth == kMaxDepth) throw InvalidArgument("tenfuse.torch: lists are nested too deeply");
  nb::list items;
  for (nb::handle item : object) items.append(mapped(item, change, depth + 1));
  return is_list ? nb::object(items) : nb::object(nb::tuple(items));
}

nb::object run(const nb::callable& function, const nb::args& arguments) {
  TorchCall call;
  const nb::object borrowed = mapped(arguments, [&](nb::handle object) {
    return torch::is_tensor(object) ? nb::cast(call.borrow(object)) : nb::borrow(object);
  });
  const ScopedContext context(call.context());
  const nb::object results = nb::steal(PyObject_CallObject(function.ptr(), borrowed.ptr()));
  if (!results) throw nb::python_error();
  call.report_writes();
  return mapped(results, [&](nb::handle object) {
    const Tensor* tensor = tensor_in(object);
    return tensor != nullptr ? call.hand_over(*tensor) : nb::borrow(object);
  });
}

bool are_plain(const nb::args& values) {
  return std::all_of(values.begin(), values.end(), [](nb::handle value) {
    if (torch::is_stock_tensor(value)) return !torch::is_meta(value);
    PyObject* raw = value.ptr();
    return value.is_none() || PyBool_Check(raw) || PyLong_CheckExact(raw) ||
           PyFloat_CheckExact(raw);
  });
}

bool are_stacked(nb::handle input, const nb::args& parameters) {
  const std::optional<torch::Layout> x = torch::exchanged_layout(input);
  if (!x || x->shape.empty() || !is_floating(x->dtype) || itemsize(x->dtype) == 1) return false;
  int64_t width = x->shape[-1];
  for (size_t i = 0; i < parameters.size(); ++i) {
    const bool is_bias = i % 2 == 1;
    if (is_bias && parameters[i].is_none()) continue;
    const std::optional<torch::Layout> own = torch::exchanged_layout(parameters[i]);
    if (!own || own->dtype != x->dtype || own->device != x->device ||
        own->shape.size() != (is_bias ? 1 : 2) || own->shape[-1] != width) {
      return false;
    }
    width = own->shape[0];
  }
  return true;
}

}  // namespace

Tensor TorchCall::borrow(nb::handle tensor) {
  nb::object source = nb::borrow(tensor);
  const auto [data, dtype, device, shape, strides] = torch::layout_of(source);
  if (!device_ || (device_->is_cpu() && !device.is_cpu())) {
    device_ = device;
    dtype_ = dtype;
  }
  if (shape.numel() == 0) return empty(shape, {.dtype = dtype, .device = device});
  Tensor view = from_memory(data, dtype, shape, strides, device, holding(source, nullptr));
  borrowed_.emplace_back(source, view.storage());
  return view;
}

ExecutionContext TorchCall::context() {
  if (!device_) throw nb::type_error("tenfuse.torch: no argument is a torch.Tensor");
  factory_.emplace(*device_);
  return {.stream = torch::current_stream(*device_),
          .allocate = [this](Device device, int64_t bytes) { return allocate(device, bytes); },
          .allow_tf32 = !device_->is_cpu() && dtype_ == DType::Float32 && torch::allows_tf32(),
          .run_on_threads = openmp_threads()};
}

Buffer TorchCall::allocate(Device device, int64_t bytes) const {
  if (!factory_ || device != device_) return backend_for(device).allocate(bytes);
  const nb::gil_scoped_acquire gil;
  const int64_t size = (bytes - 1) / itemsize(dtype_) + 1;
  nb::object flat = factory_->empty({size}, dtype_);
  void* address = torch::address_of(flat);
  if (device.is_cpu()) advise_huge_pages(address, bytes);
  allocations()[address] = {flat, dtype_, size * itemsize(dtype_)};
  return holding(std::move(flat), address);
}

nb::object TorchCall::hand_over(Tensor x) const {
  if (!factory_ || x.device() != device_)
    throw DeviceMismatch("tenfuse.torch: a result changed its device");
  if (x.size() == 0) return factory_->empty(x.shape(), x.dtype());
  if (!can_take_over(x)) x = without_gil([&] { return clone(x.detach()); });
  const Allocation allocation = allocations().extract(x.data()).mapped();
  if (x.ndim() == 1 && x.dtype() == allocation.dtype &&
      x.size() * itemsize(x.dtype()) == allocation.bytes) {
    return nb::borrow(allocation.flat);
  }
  return torch::reinterpreted(allocation.flat, allocation.dtype, x);
}

void TorchCall::report_writes() const {
  for (const auto& [tensor, storage] : borrowed_) {
    if (storage->version() != 0) torch::increment_version(tensor);
  }
}

void bind_torch_bridge(nb::module_& module) {
  module.def("_find_openmp",
             [](Given<Path> library) { find_openmp(library.as("tenfuse.torch").text); });
  module.def("_run_on_torch", &run,
             nb::sig("def _run_on_torch(function: collections.abc.Callable[..., typing.Any], /, "
                     "*arguments: typing.Any) -> typing.Any"));
  module.def("_are_plain", &are_plain, nb::sig("def _are_plain(*values: typing.Any) -> bool"),
             "Whether each is None, a number, or a tensor of no subclass that is not on `meta`.");
  module.def("_are_stacked", &are_stacked, "x"_a.none(), "parameters"_a,
             nb::sig("def _are_stacked(x: typing.Any, *parameters: typing.Any) -> bool"),
             "True only if `x` can pass through each weight and bias in turn, and all are\n"
             "ordinary tensors of one device and floating-point dtype. A bias may be None.");
}

}  // namespace tenfuse::python
