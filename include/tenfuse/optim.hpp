#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse::optim {

/// Updates parameters in place from their gradients, with one kernel per parameter. Names, defaults
/// and formulas are PyTorch's. State is float32, or float64 for a float64 parameter.
///
/// A constructor makes group 0, and `add_param_group` a further one with settings of its own. Both
/// throw InvalidArgument for a setting out of range or a parameter that is no floating leaf.
/// `options` and `set_options` read and replace a group's settings.
///
/// A captured step follows a new learning rate and weight decay. After a change of any other
/// setting, or of the parameters, its replay throws InvalidArgument.
class TENFUSE_API Optimizer {
 public:
  /// Parameters with no gradient are left alone.
  void step() const;
  /// A step that changes nothing, and does not count, unless `condition`, a 0-d bool, holds. The
  /// host does not wait for it.
  void step_if(const Tensor& condition) const;
  /// Clears every gradient.
  void zero_grad() const;

  int64_t group_count() const;
  /// Throws IndexOutOfRange.
  double lr(int64_t group = 0) const;
  /// The rate that the group had when its first schedule was made.
  std::optional<double> initial_lr(int64_t group = 0) const;
  /// For every group, or for one. It takes effect at the next step, also in a captured one.
  void set_lr(double lr) const;
  void set_lr(double lr, int64_t group) const;
  /// Those of all groups, in order.
  const std::vector<Tensor>& parameters() const;
  /// Takes a list for each group. A parameter that stays, in whichever group, keeps its state.
  void set_parameters(const std::vector<std::vector<Tensor>>& groups) const;

  /// The settings and the state, ready for `save`: "param_groups.0.lr", "state.0.step",
  /// "state.0.exp_avg" and so on. It waits for the device. The moments are not copied.
  std::map<std::string, Tensor> state_dict() const;
  /// Resumes exactly, given the same groups and order of parameters. A setting that `state` lacks
  /// stays as it is. Any other missing, unknown or misshapen key is named, and nothing changes.
  void load_state_dict(const std::map<std::string, Tensor>& state) const;

  /// For the library's own layers.
  struct State;
  State& state() const { return *state_; }

 protected:
  explicit Optimizer(const char* name);

 private:
  std::shared_ptr<State> state_;
};

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
};

/// Stochastic gradient descent, with momentum if asked.
class TENFUSE_API SGD : public Optimizer {
 public:
  explicit SGD(std::vector<Tensor> parameters, const SGDOptions& options = {});
  void add_param_group(std::vector<Tensor> parameters, const SGDOptions& options) const;
  SGDOptions options(int64_t group = 0) const;
  void set_options(const SGDOptions& options, int64_t group = 0) const;
};

struct AdamOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
  bool decoupled_weight_decay = false;
};

/// Adam. Its weight decay is added to the gradient, unless it is decoupled.
class TENFUSE_API Adam : public Optimizer {
 public:
  explicit Adam(std::vector<Tensor> parameters, const AdamOptions& options = {});
  void add_param_group(std::vector<Tensor> parameters, const AdamOptions& options) const;
  AdamOptions options(int64_t group = 0) const;
  void set_options(const AdamOptions& options, int64_t group = 0) const;
};

struct AdamWOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;
};

/// Adam with decoupled weight decay.
class TENFUSE_API AdamW : public Optimizer {
 public:
  explicit AdamW(std::vector<Tensor> parameters, const AdamWOptions& options = {});
  void add_param_group(std::vector<Tensor> parameters, const AdamWOptions& options) const;
  AdamWOptions options(int64_t group = 0) const;
  void set_options(const AdamWOptions& options, int64_t group = 0) const;
};

struct RMSpropOptions {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;
};

/// Divides each gradient by the root of a running mean of its squares.
class TENFUSE_API RMSprop : public Optimizer {
 public:
  explicit RMSprop(std::vector<Tensor> parameters, const RMSpropOptions& options = {});
  void add_param_group(std::vector<Tensor> parameters, const RMSpropOptions& options) const;
  RMSpropOptions options(int64_t group = 0) const;
  void set_options(const RMSpropOptions& options, int64_t group = 0) const;
};

}  // namespace tenfuse::optim
