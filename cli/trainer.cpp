#include "trainer.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "interrupt.hpp"
#include "tenfuse/distributed.hpp"
#include "tenfuse/ops/rng_state.hpp"

namespace tenfuse::cli {
namespace {

/// This rank's part, which may be empty.
Tensor share_of(const Tensor& indices) {
  const int64_t rank = distributed::get_rank();
  const int64_t ranks = distributed::get_world_size();
  return slice(indices, 0, indices.size() * rank / ranks, indices.size() * (rank + 1) / ranks);
}

Tensor take_out(TensorMap& state, const std::string& key) {
  const auto entry = state.extract(key);
  if (!entry) throw FormatError("it has no \"" + key + '"');
  return entry.mapped();
}

}  // namespace

Trainer::Trainer(const Classifier& model, const Examples& examples, const Schedule& schedule,
                 Generator generator)
    : model_(model),
      examples_(examples),
      schedule_(schedule),
      generator_(std::move(generator)),
      optimizer_(model.parameters(), {.lr = schedule.lr}) {
  schedule_.batch_size = std::min(schedule.batch_size, examples.count());
  const Device device = examples.images.device();
  // The other dtypes have the range without it.
  if (model.dtype() == DType::Float16) loss_scale_.emplace(device);
  loss_sum_ = zeros({}, {.device = device});
  graph_indices_ = empty({schedule_.batch_size}, {.dtype = DType::Int64, .device = device});
}

int64_t Trainer::steps_per_epoch() const {
  return (examples_.count() + schedule_.batch_size - 1) / schedule_.batch_size;
}

double Trainer::next_lr() {
  const auto total = static_cast<double>(steps_per_epoch() * schedule_.epochs);
  const auto done = static_cast<double>(steps_done_++);
  const double warm_up = std::min(1.0, 20 * (done + 1) / total);
  return schedule_.lr * warm_up * 0.5 * (1 + std::cos(std::numbers::pi * done / total));
}

void Trainer::step(const Tensor& indices) {
  const Tensor own = share_of(indices);
  const Tensor logits = model_.logits(index_select(examples_.images, 0, own));
  const Tensor loss = cross_entropy(logits, index_select(examples_.labels, 0, own), Reduction::Sum);
  // With this weight, the mean over the ranks is that over the batch, also for unequal shares.
  const double weight =
      static_cast<double>(distributed::get_world_size()) / static_cast<double>(indices.size());
  optimizer_.zero_grad();
  loss.backward(loss_scale_ ? loss_scale_->value() * weight : full_like(loss, weight));
  distributed::average_gradients(optimizer_.parameters());
  loss_scale_ ? loss_scale_->step(optimizer_) : optimizer_.step();
  loss_sum_ += loss.detach();
}

void Trainer::step_full_batch(const Tensor& indices) {
  assign(graph_indices_, indices);
  if (graph_) return graph_->replay();
  graph_ = capture([this] { step(graph_indices_); }, indices.device());
}

std::optional<double> Trainer::run_epoch(ProgressBar& progress) {
  const Tensor start = get_rng_state(generator_);
  const Tensor order = randperm(examples_.count(), {.device = loss_sum_.device()}, generator_);
  for (int64_t batch = steps_done_ % steps_per_epoch(); batch < steps_per_epoch(); ++batch) {
    if (caught_signal() != 0) {
      set_rng_state(start, generator_);
      return std::nullopt;
    }
    const int64_t first = batch * schedule_.batch_size;
    const Tensor indices = slice(order, 0, first, first + schedule_.batch_size);
    optimizer_.set_lr(next_lr());
    if (indices.size() == schedule_.batch_size && distributed::get_world_size() == 1) {
      step_full_batch(indices);
    } else {
      step(indices);
    }
    progress.show(first + indices.size());
  }
  const double loss = loss_sum() / static_cast<double>(examples_.count());
  assign(loss_sum_, 0);
  return loss;
}

double Trainer::loss_sum() const {
  const Tensor total = clone(loss_sum_);
  distributed::all_reduce(total);
  return total.item();
}

TensorMap Trainer::state() const {
  TensorMap state = optimizer_.state_dict();
  if (loss_scale_) state.merge(loss_scale_->state());
  state.insert({{"steps", full({}, steps_done_)},
                {"generator", get_rng_state(generator_)},
                {"loss_sum", full({}, loss_sum())}});
  return state;
}

void Trainer::restore(TensorMap state) {
  steps_done_ = take_out(state, "steps").item<int64_t>();
  if (steps_done_ < 0 || epochs_done() >= schedule_.epochs) {
    throw FormatError("its count of steps is out of range");
  }
  set_rng_state(take_out(state, "generator"), generator_);
  const Tensor total = take_out(state, "loss_sum");
  if (distributed::get_rank() == 0) assign(loss_sum_, total);
  if (loss_scale_) {
    for (const auto& [key, tensor] : loss_scale_->state()) assign(tensor, take_out(state, key));
  }
  optimizer_.load_state_dict(state);
}

}  // namespace tenfuse::cli
