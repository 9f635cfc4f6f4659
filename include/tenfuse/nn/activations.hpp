#pragma once

#include "tenfuse/nn/module.hpp"

namespace tenfuse::nn {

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

}  // namespace tenfuse::nn
