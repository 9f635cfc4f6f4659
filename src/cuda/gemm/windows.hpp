#pragma once

// The host's side of kernels/conv/arguments.cuh.

#include "cuda/kernels/conv/arguments.cuh"
#include "tenfuse/conv_descriptors.hpp"

namespace tenfuse::cuda {

using arguments::Windows;

arguments::SmallDivisor make_small_divisor(int64_t value);

/// `patches` is [groups, N, rows, columns, row taps, column taps, channels].
Windows make_windows(const View& images, const Shape& patches, const ConvAxis& rows,
                     const ConvAxis& columns);

/// The GEMM, with the strides of its patches counted in whole patches.
GemmDesc in_patches(const ImplicitGemmDesc& desc);

/// The largest power of two, up to 16 bytes, that divides the address of every pixel.
int64_t pixel_alignment(const Windows& windows);

/// How far the last window's first tap lies beyond the last position.
int64_t upper_corner(const arguments::WindowAxis& axis);

/// Whether TMA's im2col mode can address them, in lines of 128 bytes that hold one tap each.
bool has_im2col_map(const Windows& windows);

}  // namespace tenfuse::cuda
