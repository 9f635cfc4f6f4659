#pragma once

// Where a graph keeps the functions of its user.

#include <span>

#include "autograd/tape.hpp"
#include "tenfuse/binding.hpp"

namespace tenfuse {

/// What a checkpoint keeps for its second run.
struct Checkpointed {
  TensorFunction function;
  std::vector<autograd::SavedTensor> inputs;
};

/// The checkpoint that would make `saved` again, if there is one.
std::shared_ptr<const Checkpointed> checkpoint_of(const autograd::Deferred& saved);
/// The user's backward, if `node` is that of a Function.
const Function::Backward* backward_of(const autograd::Node& node);

}  // namespace tenfuse
