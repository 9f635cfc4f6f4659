#pragma once

#include "tenfuse/nn/module.hpp"
#include "tenfuse/ops/loss.hpp"

namespace tenfuse::nn {

/// A module of an input and a target. Its weights are buffers.
class TENFUSE_API Loss : public Module {
 public:
  using Module::forward;
  virtual Tensor forward(const Tensor& x, const Tensor& target) const = 0;
  Tensor operator()(const Tensor& x, const Tensor& target) const { return forward(x, target); }
};

/// `mse_loss` as a module.
class TENFUSE_API MSELoss : public Loss {
 public:
  explicit MSELoss(Reduction reduction = Reduction::Mean) : reduction_(reduction) {}

  using Loss::forward;
  Tensor forward(const Tensor& x, const Tensor& target) const override {
    return mse_loss(x, target, reduction_);
  }

 private:
  Reduction reduction_;
};

/// `cross_entropy` as a module.
class TENFUSE_API CrossEntropyLoss : public Loss {
 public:
  explicit CrossEntropyLoss(CrossEntropyOptions options = {}) : options_(std::move(options)) {
    register_buffer("weight", options_.weight);
  }

  using Loss::forward;
  Tensor forward(const Tensor& logits, const Tensor& target) const override {
    return cross_entropy(logits, target, options_);
  }

 private:
  CrossEntropyOptions options_;
};

/// `binary_cross_entropy_with_logits` as a module.
class TENFUSE_API BCEWithLogitsLoss : public Loss {
 public:
  explicit BCEWithLogitsLoss(BinaryCrossEntropyOptions options = {})
      : options_(std::move(options)) {
    register_buffer("weight", options_.weight);
    register_buffer("pos_weight", options_.pos_weight);
  }

  using Loss::forward;
  Tensor forward(const Tensor& logits, const Tensor& target) const override {
    return binary_cross_entropy_with_logits(logits, target, options_);
  }

 private:
  BinaryCrossEntropyOptions options_;
};

}  // namespace tenfuse::nn
