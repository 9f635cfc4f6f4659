#pragma once

// The parts of the extension module, each in the file of its name.

#include "arguments.hpp"

namespace tenfuse::python {

void bind_errors();
nb::class_<Tensor> bind_tensor(nb::module_& module);
void bind_operators(nb::class_<Tensor>& tensor);
void bind_subscripts(nb::class_<Tensor>& tensor);
void bind_dlpack(nb::module_& module, nb::class_<Tensor>& tensor);
void bind_creation(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_manipulation(nb::module_& module);
void bind_statistics(nb::module_& module, nb::class_<Tensor>& tensor);
void bind_einsum(nb::module_& module);
void bind_sets(nb::module_& module, nb::class_<Tensor>& tensor);
void bind_layers(nb::module_& module);
void bind_rotary(nb::module_& module);
void bind_transformer(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_linear_cross_entropy(nb::module_& module);
void bind_matmul(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_convolution(nb::module_& module);
void bind_epilogue(nb::module_& module);
void bind_plans(nb::module_& module);
void bind_training(nb::module_& module);
void bind_files(nb::module_& module);
void bind_quantized(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_layer_steps(nb::module_& module);
void bind_torch_bridge(nb::module_& module);
void bind_torch_segment(nb::module_& module);

}  // namespace tenfuse::python
