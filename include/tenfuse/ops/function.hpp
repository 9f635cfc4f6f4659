#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// What one call of a Function passes from its forward to its backward.
struct TENFUSE_API FunctionContext {
  /// Forward sets these, and backward gets them. One that changes in between makes backward throw.
  std::vector<Tensor> saved_tensors;
  /// For each input, whether its gradient is wanted.
  std::vector<bool> needs_input_grad;
  /// Forward may list the indices of floating outputs that have no gradient.
  std::vector<int64_t> non_differentiable;
};

/// An op with a backward of your own. A backward that is built of differentiable ops, on the
/// gradients and on saved inputs and outputs, can be differentiated again.
class TENFUSE_API Function {
 public:
  using Tensors = std::vector<Tensor>;
  /// It runs with gradients off, and changes no input.
  using Forward = std::function<Tensors(FunctionContext&, const Tensors& inputs)>;
  /// Takes a gradient for each output, zeros where none came. Gives one for each input: of its
  /// shape or one that it broadcasts to, or undefined.
  using Backward = std::function<Tensors(const FunctionContext&, const Tensors& grads)>;

  /// Errors are given in its `name`.
  Function(const std::string& name, Forward forward, Backward backward);

  /// An input may be undefined.
  Tensors apply(const Tensors& inputs) const;

 private:
  const char* name_;
  Forward forward_;
  Backward backward_;
};

}  // namespace tenfuse
