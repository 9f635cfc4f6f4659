#pragma once

#include <concepts>
#include <functional>
#include <utility>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

using TensorFunction = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

/// `function(inputs)`, keeping nothing that it saves for backward, which runs it again. The
/// gradients are those of the plain call, bit for bit: the second run gets the random numbers of
/// the first, and tensors that `function` captures get their gradients.
///
/// What `function` refers to must live until backward. It must run the same ops on the same values
/// both times, and must not call backward; where that is seen, backward throws InvalidArgument.
TENFUSE_API std::vector<Tensor> checkpoint(const TensorFunction& function,
                                           const std::vector<Tensor>& inputs);

/// The same for a function or a module from tensors to one tensor.
template <class Callable, std::same_as<Tensor>... Inputs>
Tensor checkpoint(Callable function, const Inputs&... inputs) {
  const auto spread = [function = std::move(function)]<size_t... Index>(
      const std::vector<Tensor>& given, std::index_sequence<Index...>) {
    return std::vector<Tensor>{function(given[Index]...)};
  };
  const TensorFunction listed = [spread](const std::vector<Tensor>& given) {
    return spread(given, std::index_sequence_for<Inputs...>());
  };
  return checkpoint(listed, std::vector<Tensor>{inputs...})[0];
}

}  // namespace tenfuse
