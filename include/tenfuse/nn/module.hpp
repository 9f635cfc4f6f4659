#pragma once

#include <concepts>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tenfuse/scalar_op.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::nn {

class Module;
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;
using NamedModules = std::vector<std::pair<std::string, std::shared_ptr<Module>>>;

/// What a `load_state_dict` that is not strict has passed over.
struct IncompatibleKeys {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
};

/// A layer or a model. Names and state-dict keys are PyTorch's. Like a Tensor it is a handle:
/// copies share their parameters, buffers, children and mode.
///
///     struct Gate : nn::Module {
///       nn::Linear inner = register_module("inner", nn::Linear(8, 8));
///       Tensor scale = register_parameter("scale", ones({8}));
///       Tensor forward(const Tensor& x) const override { return inner(x) * scale; }
///     };
///
/// A module that takes other arguments declares its own `forward`, after `using Module::forward;`.
class TENFUSE_API Module {
 public:
  Module();
  Module(const Module&) = default;
  Module& operator=(const Module&) = default;
  virtual ~Module() = default;

  /// Throws NotImplemented unless it is overridden.
  virtual Tensor forward(const Tensor& x) const;
  /// `forward(x)`, during which `to` on another thread waits.
  Tensor operator()(const Tensor& x) const;
  /// `activation(forward(x))` with the activation in the layer's own kernel, or nothing if the
  /// layer cannot do that. Sequential asks this of a layer that an activation follows. An override
  /// should decline for a subclass, whose `forward` may be another.
  virtual std::optional<Tensor> forward_fused(const Tensor& x, Activation activation) const;

  /// Its own parameters and its children's, such as "0.weight", frozen ones included.
  virtual NamedTensors named_parameters() const;
  /// Each parameter once, also where layers share it.
  std::vector<Tensor> parameters() const;
  /// Its own and its children's state that is not trained, such as "1.running_mean".
  NamedTensors named_buffers() const;
  std::vector<Tensor> buffers() const;
  NamedModules named_children() const;
  const std::vector<std::shared_ptr<Module>>& children() const;

  /// True at first. Dropout and batch normalisation depend on it.
  bool training() const;
  /// Sets the mode of this module and of all below it.
  void train(bool mode = true) const;
  void eval() const { train(false); }

  void zero_grad() const;
  /// Freezes every parameter, or lets it collect a gradient again.
  void set_requires_grad(bool value = true) const;
  /// Moves the parameters, their gradients and the buffers in place: every handle to one follows.
  void to(Device device) const;
  /// Converts the floating ones likewise. Throws DTypeMismatch unless `dtype` is floating.
  void to(DType dtype) const;

  /// The parameters and the persistent buffers, detached but not copied.
  std::map<std::string, Tensor> state_dict() const;
  /// Copies values in. For a misshapen key (ShapeMismatch), or if `strict` for a missing or unknown
  /// one (InvalidArgument), it names the key, and changes nothing. A quantized value takes the
  /// place of a frozen parameter, and is dequantized into any other.
  IncompatibleKeys load_state_dict(const std::map<std::string, Tensor>& state,
                                   bool strict = true) const;

 protected:
  // Each returns what it was given. A name that is empty or taken throws InvalidArgument. An
  // undefined tensor is an absent one, and is passed over.

  /// Makes a floating leaf require a gradient.
  Tensor register_parameter(std::string name, const Tensor& parameter);
  /// One that is not `persistent` follows `to`, but stays out of the state dict.
  Tensor register_buffer(std::string name, const Tensor& buffer, bool persistent = true);
  std::shared_ptr<Module> register_module(std::string name, std::shared_ptr<Module> child);
  template <std::derived_from<Module> Layer>
  Layer register_module(std::string name, Layer child) {
    register_module(std::move(name), std::make_shared<Layer>(child));
    return child;
  }

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace tenfuse::nn
