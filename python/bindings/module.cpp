#include "bindings.hpp"

NB_MODULE(_core, module) {
  using namespace tenfuse::python;
  module.doc() = "The compiled part of tenfuse.";
  // A tensor that a daemon thread or another library still holds at exit is no fault.
  nb::set_leak_warnings(false);

  bind_errors();
  nb::class_<tenfuse::Tensor> tensor = bind_tensor(module);
  bind_operators(tensor);
  bind_subscripts(tensor);
  bind_dlpack(module, tensor);
  bind_creation(module);
  bind_ops(module);
  bind_manipulation(module);
  bind_statistics(module, tensor);
  bind_einsum(module);
  bind_sets(module, tensor);
  bind_layers(module);
  bind_transformer(module);
  bind_rotary(module);
  bind_attention(module);
  bind_linear_cross_entropy(module);
  bind_matmul(module);
  bind_experts(module);
  bind_convolution(module);
  bind_epilogue(module);
  bind_plans(module);
  bind_training(module);
  bind_files(module);
  bind_quantized(module);
  bind_runtime(module);
  bind_layer_steps(module);
  bind_torch_bridge(module);
  bind_torch_segment(module);
}
