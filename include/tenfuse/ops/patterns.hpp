#pragma once

// Tensors whose elements depend on where they lie. Diagonal `k` holds the elements [i, i + k].

#include <cstdint>
#include <optional>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// A matrix, square by default, of ones on diagonal `k` and zeros elsewhere.
TENFUSE_API Tensor eye(int64_t n_rows, std::optional<int64_t> n_cols = {}, int64_t k = 0,
                       const TensorOptions& options = {});
/// `num` evenly spaced numbers from `start` to `stop`, or without `endpoint` to one step short of
/// it. An integer dtype truncates them.
TENFUSE_API Tensor linspace(double start, double stop, int64_t num, bool endpoint = true,
                            const TensorOptions& options = {});

/// Which axis of a grid each vector runs along: `Ij` keeps their order, and `Xy` swaps the first
/// two.
enum class GridIndexing : uint8_t { Xy, Ij };

/// Each vector as a view that is broadcast to the grid of them all. Differentiable.
TENFUSE_API std::vector<Tensor> meshgrid(const std::vector<Tensor>& arrays,
                                         GridIndexing indexing = GridIndexing::Xy);

/// The matrices of the last two axes, with zeros above diagonal `k`. Differentiable.
TENFUSE_API Tensor tril(const Tensor& x, int64_t k = 0);
/// As `tril`, with zeros below diagonal `k`.
TENFUSE_API Tensor triu(const Tensor& x, int64_t k = 0);

}  // namespace tenfuse
