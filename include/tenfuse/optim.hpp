#pragma once

#include <array>
#include <memory>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse::optim {

/// Updates parameters in place from their gradients, with one kernel per parameter. Names, defaults
/// and formulas are PyTorch's. State is float32, or float64 for a float64 parameter. Constructors
/// throw InvalidArgument for a setting out of range or a parameter that is no floating leaf.
class TENFUSE_API Optimizer {
 public:
  /// Parameters with no gradient are left alone.
  void step() const;
  /// Clears every gradient.
  void zero_grad() const;

  double lr() const;
  /// Takes effect at the next step, also in a captured one.
  void set_lr(double lr) const;
  const std::vector<Tensor>& parameters() const;

  /// For the library's own layers.
  struct State;

 protected:
  explicit Optimizer(std::shared_ptr<State> state) : state_(std::move(state)) {}

 private:
  std::shared_ptr<State> state_;
};

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// Stochastic gradient descent, with momentum if asked.
class TENFUSE_API SGD : public Optimizer {
 public:
  explicit SGD(std::vector<Tensor> parameters, const SGDOptions& options = {});
};

struct AdamWOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

/// Adam with decoupled weight decay.
class TENFUSE_API AdamW : public Optimizer {
 public:
  explicit AdamW(std::vector<Tensor> parameters, const AdamWOptions& options = {});
};

}  // namespace tenfuse::optim
