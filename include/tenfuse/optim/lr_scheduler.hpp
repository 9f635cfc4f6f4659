#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tenfuse/optim.hpp"

namespace tenfuse::optim::lr_scheduler {

/// Sets the learning rate of each of an optimizer's groups. Making one sets the rate of step 0. The
/// base rate is the one that a group had when its first schedule was made. LinearLR and
/// CosineAnnealingLR scale the present rate, so they combine with each other and with `set_lr`.
/// Copies share their state. Constructors throw InvalidArgument for a setting out of range.
class TENFUSE_API LRScheduler {
 public:
  /// Moves on by one step; call it after the optimizer's. A captured call runs on each replay.
  void step() const;
  /// The steps so far.
  int64_t last_epoch() const;
  /// Each group's rate.
  std::vector<double> get_last_lr() const;

  /// "last_epoch", "base_lrs" and "last_lrs", ready for `save`.
  std::map<std::string, Tensor> state_dict() const;
  /// Resumes exactly, and sets the rates. A bad key is named, and nothing changes.
  void load_state_dict(const std::map<std::string, Tensor>& state) const;

  /// For the library's own layers.
  struct Point {
    int64_t group;
    int64_t step;
    double base_lr;
    /// The rate before this step, if there is one to go on from.
    std::optional<double> last_lr{};
  };
  struct State;
  State& state() const { return *state_; }

 protected:
  using Curve = std::function<double(const Point&)>;
  LRScheduler(const Optimizer& optimizer, Curve curve);

 private:
  std::shared_ptr<State> state_;
};

/// The base rate times `lr_lambda(step)`.
class TENFUSE_API LambdaLR : public LRScheduler {
 public:
  LambdaLR(const Optimizer& optimizer, std::function<double(int64_t step)> lr_lambda);
  /// With a function for each group.
  LambdaLR(const Optimizer& optimizer, std::vector<std::function<double(int64_t step)>> lr_lambdas);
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

/// The first of `schedulers`, and from each of the rising `milestones` on the next, which starts
/// from the base rate.
class TENFUSE_API SequentialLR : public LRScheduler {
 public:
  SequentialLR(const Optimizer& optimizer, const std::vector<LRScheduler>& schedulers,
               const std::vector<int64_t>& milestones);
};

}  // namespace tenfuse::optim::lr_scheduler
