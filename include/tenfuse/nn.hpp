#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tenfuse/ops/random.hpp"
#include "tenfuse/scalar_op.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::nn {

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

/// A layer or a model. Names and state-dict keys are PyTorch's.
class TENFUSE_API Module {
 public:
  virtual ~Module() = default;

  virtual Tensor forward(const Tensor& x) const = 0;
  Tensor operator()(const Tensor& x) const { return forward(x); }

  /// Its own parameters and its children's, such as "0.weight".
  virtual NamedTensors named_parameters() const { return {}; }
  /// Each parameter once, also where layers share it.
  std::vector<Tensor> parameters() const;
  void zero_grad() const;

  /// The parameters, detached but not copied.
  std::map<std::string, Tensor> state_dict() const;
  /// Copies values into the parameters. For a missing, unknown (InvalidArgument) or misshapen
  /// (ShapeMismatch) key it names the key, and changes nothing.
  void load_state_dict(const std::map<std::string, Tensor>& state) const;
};

struct LinearOptions {
  bool bias = true;
  /// Runs in the product's kernel.
  Activation activation = Activation::None;
  DType dtype = DType::Float32;
  Device device{};
};

/// `activation(x @ weightᵀ + bias)`. Parameters start uniform within ±1/sqrt(in_features).
///
/// An `x` of a narrower floating dtype makes the layer compute in that dtype, from rounded copies
/// of its parameters, which stay the master weights.
class TENFUSE_API Linear : public Module {
 public:
  Linear(int64_t in_features, int64_t out_features, const LinearOptions& options = {},
         const Generator& generator = default_generator());

  Tensor forward(const Tensor& x) const override;
  /// The layer with another activation than its own.
  Tensor forward(const Tensor& x, Activation activation) const;
  NamedTensors named_parameters() const override;

  /// [out_features, in_features].
  const Tensor& weight() const { return weight_; }
  /// [out_features], or undefined.
  const Tensor& bias() const { return bias_; }
  Activation activation() const { return activation_; }

 private:
  Tensor weight_;
  Tensor bias_;
  Activation activation_;
};

/// An activation as a layer.
class TENFUSE_API Activate : public Module {
 public:
  explicit Activate(Activation activation) : activation_(activation) {}
  Tensor forward(const Tensor& x) const override;
  Activation activation() const { return activation_; }

 private:
  Activation activation_;
};

template <Activation Kind>
struct TENFUSE_API FixedActivation : Activate {
  FixedActivation() : Activate(Kind) {}
};
using ReLU = FixedActivation<Activation::Relu>;
using GELU = FixedActivation<Activation::Gelu>;
using SiLU = FixedActivation<Activation::Silu>;
using Sigmoid = FixedActivation<Activation::Sigmoid>;
using Tanh = FixedActivation<Activation::Tanh>;

/// Layers applied in turn. A Linear and the activation after it run as one kernel.
class TENFUSE_API Sequential : public Module {
 public:
  Sequential() = default;
  /// Takes copies, which share their parameters with the originals.
  template <std::derived_from<Module>... Layers>
  explicit Sequential(Layers... layers) : layers_{std::make_shared<Layers>(std::move(layers))...} {}

  void append(std::shared_ptr<Module> layer);
  const std::vector<std::shared_ptr<Module>>& layers() const { return layers_; }

  Tensor forward(const Tensor& x) const override;
  NamedTensors named_parameters() const override;

 private:
  std::vector<std::shared_ptr<Module>> layers_;
};

}  // namespace tenfuse::nn
