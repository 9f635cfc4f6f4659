#pragma once

#include <concepts>
#include <memory>
#include <vector>

#include "tenfuse/nn/module.hpp"

namespace tenfuse::nn {

/// Returns its input.
class TENFUSE_API Identity : public Module {
 public:
  Tensor forward(const Tensor& x) const override { return x; }
};

/// Modules under the names "0", "1" and so on. It has no `forward`.
class TENFUSE_API ModuleList : public Module {
 public:
  ModuleList() = default;
  template <std::derived_from<Module>... Layers>
  explicit ModuleList(Layers... layers) {
    (append(std::move(layers)), ...);
  }

  void append(std::shared_ptr<Module> layer);
  template <std::derived_from<Module> Layer>
  void append(Layer layer) {
    append(std::make_shared<Layer>(std::move(layer)));
  }

  const std::vector<std::shared_ptr<Module>>& layers() const { return children(); }
  int64_t size() const { return static_cast<int64_t>(layers().size()); }
  /// A negative index counts from the end. Throws IndexOutOfRange.
  const Module& operator[](int64_t index) const;
  /// A layer as the type that it has. Throws InvalidArgument if it has another.
  template <std::derived_from<Module> Layer>
  const Layer& at(int64_t index) const {
    const auto* layer = dynamic_cast<const Layer*>(&(*this)[index]);
    if (layer == nullptr) refuse_type(index);
    return *layer;
  }

 private:
  [[noreturn]] static void refuse_type(int64_t index);
};

/// Layers applied in turn. A Linear or a convolution runs the activation after it in its kernel.
class TENFUSE_API Sequential : public ModuleList {
 public:
  Sequential() = default;
  template <std::derived_from<Module>... Layers>
  explicit Sequential(Layers... layers) {
    (append(std::move(layers)), ...);
  }

  Tensor forward(const Tensor& x) const override;
};

}  // namespace tenfuse::nn
