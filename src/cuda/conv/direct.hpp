#pragma once

// Convolution in groups too narrow for a GEMM: kernels/conv/direct.cuh and direct_wgrad.cuh.

#include "cuda/runtime/context.hpp"
#include "tenfuse/conv_descriptors.hpp"

namespace tenfuse::cuda {

/// `Backend::has_direct_conv`.
bool suits_direct_conv(const Shape& filters);

std::string direct_conv_source(const DirectConvDesc& desc);
std::string direct_conv_wgrad_source(const DirectConvWgradDesc& desc);

void launch_direct_conv(Context& context, const DirectConvDesc& desc);
void launch_direct_conv_wgrad(Context& context, const DirectConvWgradDesc& desc);

}  // namespace tenfuse::cuda
