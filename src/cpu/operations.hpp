#pragma once

// The CPU's side of each kernel method of Backend, but for the GEMM.

#include "tenfuse/attention_descriptors.hpp"
#include "tenfuse/conv_descriptors.hpp"
#include "tenfuse/descriptors.hpp"

namespace tenfuse::cpu {

void map(const MapDesc& desc);
void reduce(const ReduceDesc& desc);
void argmax(const ArgmaxDesc& desc);
void softmax(const SoftmaxDesc& desc);
void softmax_backward(const SoftmaxBackwardDesc& desc);
void scan(const ScanDesc& desc);
void argsort(const ArgsortDesc& desc);
void norm(const NormDesc& desc);
void norm_backward(const NormBackwardDesc& desc);
void index_select(const IndexSelectDesc& desc);
void index_add(const IndexAddDesc& desc);
void dequantize(const BlocksDesc& desc);
void quantize(const BlocksDesc& desc);
bool supports(const AttentionDesc& desc);
void attention(const AttentionDesc& desc);
void attention_backward(const AttentionBackwardDesc& desc);
void implicit_gemm(const ImplicitGemmDesc& desc);
bool has_direct_conv(DType dtype, const Shape& filters);
void direct_conv(const DirectConvDesc& desc);
void direct_conv_wgrad(const DirectConvWgradDesc& desc);

}  // namespace tenfuse::cpu
