#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tenfuse/optim.hpp"

namespace tenfuse::optim::lr_scheduler {

/// Sets the learning rate of each of an optimizer's groups, from the rate that the group had when
/// its first schedule was made, and the number of steps so far. Making one sets the rate of step 0.
/// Copies share their state. Constructors throw InvalidArgument for a setting out of range.
class TENFUSE_API LRScheduler {
 public:
  /// Moves on by one step; call it after the optimizer's. A captured call runs on each replay.
  void step() const;
  /// The steps so far.
  int64_t last_epoch() const;
  /// Each group's rate.
  std::vector<double> get_last_lr() const;

  /// "last_epoch" and "base_lrs", ready for `save`.
  std::map<std::string, Tensor> state_dict() const;
  /// Resumes exactly, and sets the rates. A bad key is named, and nothing changes.
  void load_state_dict(const std::map<std::string, Tensor>& state) const;

  /// For the library's own layers.
  struct State;
  State& state() const { return *state_; }

 protected:
  using Curve = std::function<double(double base_lr, int64_t step)>;
  LRScheduler(const Optimizer& optimizer, Curve curve);

 private:
  std::shared_ptr<State> state_;
};

/// The base rate times `lr_lambda(step)`.
class TENFUSE_API LambdaLR : public LRScheduler {
 public:
  LambdaLR(const Optimizer& optimizer, std::function<double(int64_t step)> lr_lambda);
};

/// The base rate times a factor that goes from `start_factor` to `end_factor` in `total_iters`
/// steps, and stays there: a warm-up.
class TENFUSE_API LinearLR : public LRScheduler {
 public:
  explicit LinearLR(const Optimizer& optimizer, double start_factor = 1.0 / 3,
                    double end_factor = 1, int64_t total_iters = 5);
};

/// A cosine that falls from the base rate to `eta_min` in `t_max` steps, and then rises again.
class TENFUSE_API CosineAnnealingLR : public LRScheduler {
 public:
  CosineAnnealingLR(const Optimizer& optimizer, int64_t t_max, double eta_min = 0);
};

/// The first of `schedulers`, and from each of the rising `milestones` on the next from its start.
class TENFUSE_API SequentialLR : public LRScheduler {
 public:
  SequentialLR(const Optimizer& optimizer, const std::vector<LRScheduler>& schedulers,
               const std::vector<int64_t>& milestones);
};

}  // namespace tenfuse::optim::lr_scheduler
