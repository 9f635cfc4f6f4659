#include "tenfuse/nn/batch_norm.hpp"

#include <typeinfo>

#include "core/tensor_lock.hpp"
#include "ops/core/check.hpp"
#include "ops/core/replay.hpp"
#include "tenfuse/ops/batch_norm.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::nn {
namespace {

const char* layer_name(int axes) { return axes == 1 ? "BatchNorm1d" : "BatchNorm2d"; }

}  // namespace

BatchNorm::BatchNorm(int axes, int64_t num_features, const BatchNormLayerOptions& options)
    : axes_(axes), options_(options) {
  if (num_features < 0) {
    fail<InvalidArgument>(layer_name(axes), "num_features is ", num_features,
                          "; it must be 0 or more");
  }
  const TensorOptions like{.dtype = options.dtype, .device = options.device};
  check_floating(layer_name(axes), empty({0}, like));
  if (options.affine) {
    weight_ = register_parameter("weight", ones({num_features}, like));
    bias_ = register_parameter("bias", zeros({num_features}, like));
  }
  if (options.track_running_stats) {
    running_mean_ = register_buffer("running_mean", zeros({num_features}, like));
    running_var_ = register_buffer("running_var", ones({num_features}, like));
    num_batches_tracked_ = register_buffer(
        "num_batches_tracked", zeros({}, {.dtype = DType::Int64, .device = options.device}));
  }
}

Tensor BatchNorm::forward(const Tensor& x) const { return forward(x, Activation::None); }

Tensor BatchNorm::forward(const Tensor& x, const ActivationFunction& activation,
                          const Tensor& skip) const {
  const UsingTensors in_use;
  check_defined(layer_name(axes_), {x});
  if (x.ndim() != axes_ + 2 && (axes_ != 1 || x.ndim() != 2)) {
    fail<ShapeMismatch>(layer_name(axes_), "the input is ", x.shape(), "; it must be ",
                        axes_ == 1 ? "[N, C] or [N, C, L]" : "[N, C, H, W]");
  }
  const bool updates = training() && running_mean_.defined();
  double momentum = options_.momentum.value_or(0);
  if (updates && !options_.momentum) momentum = 1 / (num_batches_tracked_.item() + 1);
  const Tensor y = batch_norm(
      x, running_mean_, running_var_, weight_, bias_,
      {training() || !running_mean_.defined(), momentum, options_.eps, activation, skip});
  if (updates && !is_repeating()) {
    Tensor count = num_batches_tracked_;
    count += 1;
  }
  return y;
}

std::optional<Tensor> BatchNorm::forward_fused(const Tensor& x, Activation activation) const {
  if (typeid(*this) != typeid(BatchNorm1d) && typeid(*this) != typeid(BatchNorm2d))
    return std::nullopt;
  return forward(x, activation);
}

}  // namespace tenfuse::nn
