#pragma once

#include <optional>

#include "classifier.hpp"
#include "loss_scale.hpp"
#include "progress.hpp"

namespace tenfuse::cli {

struct Schedule {
  int epochs;
  /// Over all ranks.
  int64_t batch_size;
  /// The highest learning rate. It rises to that in the first twentieth of the steps, and then
  /// falls to 0 along a cosine.
  double lr;
};

/// Fits a classifier with AdamW. Each rank takes its share of every batch, and all make the same
/// calls. It refers to `model` and `examples`.
class Trainer {
 public:
  Trainer(const Classifier& model, const Examples& examples, const Schedule& schedule,
          Generator generator);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// What is left of a pass over the examples in a new order. Returns the mean loss, once the
  /// device is done; or nothing, if a signal has stopped it between two steps.
  std::optional<double> run_epoch(ProgressBar& progress);

  int64_t epochs_done() const { return steps_done_ / steps_per_epoch(); }
  /// In this epoch.
  int64_t images_left() const {
    return examples_.count() - steps_done_ % steps_per_epoch() * schedule_.batch_size;
  }
  /// Over this epoch's steps so far, and over the ranks.
  double loss_sum() const;
  int64_t skipped_steps() const { return loss_scale_ ? loss_scale_->skipped_steps() : 0; }

  /// All that the further steps depend on, but for the model.
  TensorMap state() const;
  void restore(TensorMap state);

 private:
  int64_t steps_per_epoch() const;
  double next_lr();
  void step(const Tensor& indices);
  /// The same step, replayed as one graph.
  void step_full_batch(const Tensor& indices);

  const Classifier& model_;
  const Examples& examples_;
  Schedule schedule_;
  /// It stands where this epoch's order is drawn.
  Generator generator_;
  optim::AdamW optimizer_;
  std::optional<LossScale> loss_scale_;
  Tensor loss_sum_;
  Tensor graph_indices_;
  std::optional<Graph> graph_;
  int64_t steps_done_ = 0;
};

}  // namespace tenfuse::cli
