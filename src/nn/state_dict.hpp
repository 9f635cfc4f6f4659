#pragma once

#include <map>
#include <string>

#include "tenfuse/nn/module.hpp"

namespace tenfuse::nn {

using StateDict = std::map<std::string, Tensor>;

/// Copies each of `given` into the tensor of its key in `own`, by the rules of
/// `Module::load_state_dict`. `owner` is what a message calls the holder of `own`.
IncompatibleKeys copy_state(const char* owner, const StateDict& own, const StateDict& given,
                            bool strict = true);

}  // namespace tenfuse::nn
