#pragma once

#include <optional>

#include "classifier.hpp"
#include "progress.hpp"

namespace tenfuse::cli {

struct Schedule {
  int epochs;
  int64_t batch_size;
  /// The highest learning rate. It rises to that in the first twentieth of the steps, and then
  /// falls to 0 along a cosine.
  double lr;
  /// What the loss is multiplied by for backward. AdamW's steps do not depend on it.
  double loss_scale;
};

/// Fits a classifier with AdamW. It refers to `model` and `examples`.
class Trainer {
 public:
  Trainer(const Classifier& model, const Examples& examples, const Schedule& schedule,
          Generator generator);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// One pass over the examples in a new order. Returns the mean loss, once the device is done.
  double run_epoch(ProgressBar& progress);

 private:
  double next_lr();
  void step(const Tensor& indices);
  /// The same step, replayed as one graph.
  void step_full_batch(const Tensor& indices);

  const Classifier& model_;
  const Examples& examples_;
  Schedule schedule_;
  Generator generator_;
  optim::AdamW optimizer_;
  Tensor loss_sum_;
  Tensor graph_indices_;
  std::optional<Graph> graph_;
  int64_t steps_done_ = 0;
};

}  // namespace tenfuse::cli
