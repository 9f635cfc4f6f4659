#include "trainer.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tenfuse::cli {

Trainer::Trainer(const Classifier& model, const Examples& examples, const Schedule& schedule,
                 Generator generator)
    : model_(model),
      examples_(examples),
      schedule_(schedule),
      generator_(std::move(generator)),
      optimizer_(model.parameters(),
                 {.lr = schedule.lr, .eps = optim::AdamWOptions().eps * schedule.loss_scale}) {
  schedule_.batch_size = std::min(schedule.batch_size, examples.count());
  const Device device = examples.images.device();
  loss_sum_ = zeros({}, {.device = device});
  graph_indices_ = empty({schedule_.batch_size}, {.dtype = DType::Int64, .device = device});
}

double Trainer::next_lr() {
  const int64_t steps_per_epoch =
      (examples_.count() + schedule_.batch_size - 1) / schedule_.batch_size;
  const auto total = static_cast<double>(steps_per_epoch * schedule_.epochs);
  const auto done = static_cast<double>(steps_done_++);
  const double warm_up = std::min(1.0, 20 * (done + 1) / total);
  return schedule_.lr * warm_up * 0.5 * (1 + std::cos(std::numbers::pi * done / total));
}

void Trainer::step(const Tensor& indices) {
  const Tensor logits = model_.logits(index_select(examples_.images, 0, indices));
  const Tensor loss =
      cross_entropy(logits, index_select(examples_.labels, 0, indices), Reduction::Sum);
  optimizer_.zero_grad();
  loss.backward(full_like(loss, schedule_.loss_scale / static_cast<double>(indices.size())));
  optimizer_.step();
  loss_sum_ += loss.detach();
}

void Trainer::step_full_batch(const Tensor& indices) {
  assign(graph_indices_, indices);
  if (graph_) return graph_->replay();
  graph_ = capture([this] { step(graph_indices_); }, indices.device());
}

double Trainer::run_epoch(ProgressBar& progress) {
  const Tensor order = randperm(examples_.count(), {.device = loss_sum_.device()}, generator_);
  assign(loss_sum_, 0);
  for (int64_t first = 0; first < examples_.count(); first += schedule_.batch_size) {
    const Tensor indices = slice(order, 0, first, first + schedule_.batch_size);
    optimizer_.set_lr(next_lr());
    if (indices.size() == schedule_.batch_size) {
      step_full_batch(indices);
    } else {
      step(indices);
    }
    progress.show(first + indices.size());
  }
  return loss_sum_.item() / static_cast<double>(examples_.count());
}

}  // namespace tenfuse::cli
