// Devices, threads, counters, streams and graphs.

#include "tenfuse/runtime.hpp"
#include "callbacks.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/capture.hpp"
#include "tenfuse/error.hpp"

namespace tenfuse::python {
namespace {

/// Python cannot promise that scopes end in order, so each thread has one scope, which is replaced.
void set_stream(uintptr_t stream) {
  thread_local std::optional<ScopedContext> scope;
  thread_local const ExecutionContext* own = nullptr;
  const ExecutionContext& current = current_context();
  if (scope ? &current != own : current.stream != nullptr || current.allocate) {
    throw InvalidArgument("stream: it cannot change within capture or tenfuse.torch.run");
  }
  scope.reset();
  scope.emplace(ExecutionContext{.stream = reinterpret_cast<void*>(stream)});
  own = &current_context();
}

void bind_devices(nb::module_& module) {
  define(module, "synchronize", &synchronize, "device"_a = "cpu",
         "Waits for the work that `device` has been given, and raises what it has found wrong.");
  define(module, "empty_cache", &empty_cache, "device"_a = "cpu",
         "Gives the memory that `device` has cached back to the system.");
  define(module, "registered_devices", &registered_devices,
         "Every device that can be used, sorted. This looks for GPUs.");
  define(module, "best_device", &best_device,
         "The first CUDA device, else the first real WebGPU adapter, else the CPU.");
  define(
      module, "_device_reports", +[] {
        std::vector<std::tuple<Device, bool, std::string>> reports;
        for (const auto& [device, available, detail] : device_reports()) {
          reports.emplace_back(device, available, detail);
        }
        return reports;
      });
  define(
      module, "describe", +[](Device device) { return backend_for(device).description(); },
      "device"_a = "cpu", "The hardware and the code path of `device`, in a line.");
  define(
      module, "measure_peak_flops",
      +[](DType dtype, Device device) { return backend_for(device).measure_peak_flops(dtype); },
      "dtype"_a = "float32", "device"_a = "cpu",
      "The flops per second of a multiply-add loop that touches no memory: a GEMM's limit.");
  define(
      module, "add_library_directory",
      +[](const Path& directory) { add_library_directory(directory.text); }, "directory"_a,
      "Adds a folder in which to look for NVRTC and wgpu-native, before the system's places.");
  module.def("_device_name", [](Given<Device> device) { return to_string(device.as("Device")); });
  module.def("_stream", [] { return reinterpret_cast<uintptr_t>(current_context().stream); });
  module.def("_set_stream", &set_stream);
}

void bind_settings(nb::module_& module) {
  module.def("set_num_threads", &set_num_threads, "count"_a, nb::call_guard<ReleasedGil>(),
             "Sets the CPU backend's threads, the caller's included. Results do not depend on it.");
  module.def("get_num_threads", &get_num_threads, nb::call_guard<ReleasedGil>(),
             "By default TENFUSE_NUM_THREADS, else the processors that this process may use.");
  module.def("set_allow_tf32", &set_allow_tf32, "allow"_a,
             "Lets float32 GEMMs round their operands to TF32 on a GPU that has it.");
  module.def("get_allow_tf32", &get_allow_tf32, "Whether TF32 is allowed. By default it is not.");
  module.def("set_allow_int8_activations", &set_allow_int8_activations, "allow"_a,
             "Lets a GEMM with a quantized weight round its other operand to 8 bits.");
  module.def("get_allow_int8_activations", &get_allow_int8_activations,
             "Whether 8-bit activations are allowed. By default they are not.");
  module.def("set_batch_invariant", &set_batch_invariant, "on"_a,
             "While it is on, a row's result has the same bits whatever other rows are in the\n"
             "call. On a device that cannot promise that, ops that sum raise NotImplemented.");
  module.def("get_batch_invariant", &get_batch_invariant,
             "Whether batch invariance is on. By default it is not.");
  module.def("_stats", [] {
    const Stats now = stats();
    return std::tuple(now.launches, now.cpu_fallbacks, now.compiles, now.peak_bytes,
                      now.live_bytes);
  });
  module.def("reset_stats", &reset_stats,
             "Zeroes the counts of `stats`, and lowers `peak_bytes` to `live_bytes`.");
  module.def("version", &version, "\"major.minor.patch\".");
}

void bind_graphs(nb::module_& module) {
  nb::class_<Graph>(module, "Graph", nb::dynamic_attr(),
                    "A step that `capture` has recorded. It keeps the step's tensors alive.")
      .def("replay", &Graph::replay, nb::call_guard<ReleasedGil>(),
           "Runs the step again, on the same memory: give it new inputs with `assign`. Optimizers\n"
           "and generators move on, and a changed learning rate takes effect.");
  module.def(
      "capture",
      [](const nb::callable& step, Given<Device> device) {
        // The Python graph owns the step, where the collector sees it. Not every callable takes a
        // weak reference.
        const nb::object owned = nb::module_::import_("functools").attr("partial")(step);
        const std::function<void()> run = [callback = WeakCallback(owned)] {
          const nb::gil_scoped_acquire gil;
          if (gil.is_valid()) callback.get("capture")();
        };
        nb::object graph = nb::cast(
            without_gil([&, device = device.as("capture")] { return capture(run, device); }));
        graph.attr("_step") = owned;
        return graph;
      },
      "step"_a, "device"_a = "cuda",
      nb::sig("def capture(step: collections.abc.Callable[[], object], device: str = 'cuda') -> "
              "Graph"),
      "Runs `step` once, and keeps its kernels on `device` as one CUDA graph. There, `step` must\n"
      "not read a result or copy to or from the host. A device with no graphs keeps `step`\n"
      "itself, and calls it on each replay.");
}

}  // namespace

void bind_runtime(nb::module_& module) {
  bind_devices(module);
  bind_settings(module);
  bind_graphs(module);
}

}  // namespace tenfuse::python
