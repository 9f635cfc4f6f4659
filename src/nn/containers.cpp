#include "tenfuse/nn/containers.hpp"

#include <typeinfo>

#include "core/fail.hpp"
#include "core/tensor_lock.hpp"
#include "tenfuse/nn/activations.hpp"

namespace tenfuse::nn {
namespace {

template <class... Types>
bool is_exactly(const Module& layer) {
  return ((typeid(layer) == typeid(Types)) || ...);
}

/// `next(layer(x))` in one kernel, if that can be done. A subclass of an activation may have
/// another `forward`, and is left alone.
std::optional<Tensor> fused(const Module& layer, const Module& next, const Tensor& x) {
  if (!is_exactly<Activate, ReLU, GELU, SiLU, Sigmoid, Tanh>(next)) return std::nullopt;
  return layer.forward_fused(x, static_cast<const Activate&>(next).activation());
}

}  // namespace

void ModuleList::append(std::shared_ptr<Module> layer) {
  register_module(std::to_string(size()), std::move(layer));
}

const Module& ModuleList::operator[](int64_t index) const {
  if (index < -size() || index >= size()) {
    fail<IndexOutOfRange>("ModuleList", "index ", index, " is out of range for ", size(),
                          " layers");
  }
  return *layers()[index < 0 ? index + size() : index];
}

void ModuleList::refuse_type(int64_t index) {
  fail<InvalidArgument>("ModuleList", "layer ", index, " has another type than the one asked for");
}

Tensor Sequential::forward(const Tensor& x) const {
  const UsingTensors in_use;
  const std::vector<std::shared_ptr<Module>>& all = layers();
  Tensor y = x;
  for (size_t i = 0; i < all.size(); ++i) {
    const std::optional<Tensor> both =
        i + 1 < all.size() ? fused(*all[i], *all[i + 1], y) : std::nullopt;
    y = both ? *both : all[i]->forward(y);
    if (both) ++i;
  }
  return y;
}

}  // namespace tenfuse::nn
