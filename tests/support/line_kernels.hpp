#pragma once

// Checks of a backend's norms, scans and sorts, for the tests that choose sizes and layouts to
// reach each of its variants. They call the seam, so no op rearranges the input first.

#include "support/assertions.hpp"
#include "tenfuse/descriptors.hpp"

namespace tenfuse::test {

/// An undefined tensor gives a view with no storage.
View view_of(const Tensor& tensor);

/// Layer and RMS norm, forward and backward, over the rows of a new matrix.
AssertionResult norms_match(Inputs& inputs, const Shape& shape, Layout layout = Layout::Dense);

// These work along the middle axis of a new tensor of three.

/// Sums and products, of values that make them exact in any order.
AssertionResult scans_match(Inputs& inputs, const Shape& shape, Layout layout = Layout::Dense);
/// All in ascending order, and the first third in descending order, with ties, NaN and both zeros.
AssertionResult sorts_match(Inputs& inputs, const Shape& shape, Layout layout = Layout::Dense);

}  // namespace tenfuse::test
