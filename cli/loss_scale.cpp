#include "loss_scale.hpp"

#include <cmath>

#include "tenfuse/nn/clip_grad.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::cli {
namespace {

// Powers of two, so that scaling rounds nothing.
constexpr double kLargest = 1024;
constexpr double kSmallest = 1.0 / 1024;
constexpr int kCleanStepsToGrow = 100;

}  // namespace

LossScale::LossScale(Device device)
    : value_(full({}, kLargest, {.device = device})),
      clean_(zeros({}, {DType::Int32, device})),
      skipped_(zeros({}, {DType::Int32, device})) {}

void LossScale::step(const optim::Optimizer& optimizer) const {
  std::vector<Tensor> gradients;
  for (const Tensor& parameter : optimizer.parameters())
    gradients.emplace_back(parameter.grad()) /= value_;
  const Tensor finite = nn::get_total_norm(gradients) < HUGE_VAL;
  optimizer.step_if(finite);
  const Tensor grows = clean_ >= kCleanStepsToGrow;
  const Tensor factor = where(finite, grows + 1.0, 0.5);
  assign(value_, clip(value_ * factor, kSmallest, kLargest));
  assign(clean_, where(factor == 1, clean_ + 1, 0));
  assign(skipped_, where(finite, skipped_, skipped_ + 1));
}

TensorMap LossScale::state() const {
  return {{"loss_scale", value_}, {"clean_steps", clean_}, {"skipped_steps", skipped_}};
}

}  // namespace tenfuse::cli
