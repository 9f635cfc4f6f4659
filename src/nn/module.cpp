#include <set>

#include "ops/check.hpp"
#include "tenfuse/autograd.hpp"
#include "tenfuse/nn.hpp"
#include "tenfuse/ops/copy.hpp"

namespace tenfuse::nn {

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> unique;
  std::set<const detail::TensorState*> seen;
  for (const auto& [key, parameter] : named_parameters()) {
    if (seen.insert(&parameter.state()).second) unique.push_back(parameter);
  }
  return unique;
}

void Module::zero_grad() const {
  for (const Tensor& parameter : parameters()) parameter.set_grad({});
}

std::map<std::string, Tensor> Module::state_dict() const {
  std::map<std::string, Tensor> state;
  for (const auto& [key, parameter] : named_parameters()) state.emplace(key, parameter.detach());
  return state;
}

void Module::load_state_dict(const std::map<std::string, Tensor>& state) const {
  constexpr const char* kOp = "load_state_dict";
  const std::map<std::string, Tensor> own = state_dict();
  for (const auto& [key, parameter] : own) {
    const auto found = state.find(key);
    if (found == state.end() || !found->second.defined()) {
      fail<InvalidArgument>(kOp, "the key \"", key, "\" is missing");
    }
    check_same_shape(kOp, concat('"', key, '"').c_str(), found->second, parameter.shape());
  }
  for (const auto& [key, value] : state) {
    if (!own.contains(key)) fail<InvalidArgument>(kOp, "the model has no key \"", key, '"');
  }
  const auto guard = no_grad();
  for (const auto& [key, parameter] : own) assign(parameter, state.at(key));
}

}  // namespace tenfuse::nn
