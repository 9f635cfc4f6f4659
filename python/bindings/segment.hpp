#pragma once

// A run of native layers that is one node on PyTorch's tape. `_program.py` builds it.

#include "native_layers.hpp"

namespace tenfuse::python {

/// Its values are numbered: the inputs, then each step's results.
class Segment {
 public:
  static constexpr int kAbsent = -1;

  /// An axis of a reshape: as long as the axis `size` of `value`, or `size` if that is absent.
  struct Extent {
    int value;
    int64_t size;
  };

  struct Step {
    const NativeLayer* layer;
    LayerSettings settings;
    std::vector<int> inputs;
    std::vector<Extent> shape;
    int result_count = 1;
    int first_result = 0;
  };

  /// What backward needs to know of one call of `forward`. It holds no tensor: PyTorch saves those.
  struct Tape {
    struct Value {
      Shape shape{};
      DType dtype = DType::Float32;
      bool is_defined = false;
      bool is_tracked = false;
      /// The step that made it as a view of its input, if any. Backward takes that view again.
      int view_step = kAbsent;
      /// The first step whose backward reads it, or a view of it.
      int first_reader = kAbsent;
    };
    /// What the steps kept comes after the segment's own values.
    std::vector<Value> values;
    /// For each step, the first of the values that it kept, and how many.
    std::vector<std::pair<int, int>> kept;
    /// The values, other than inputs, that backward must be given.
    std::vector<int> saved;
    Device device;
  };

  struct Forward {
    std::vector<Tensor> outputs;
    /// As the tape lists them.
    std::vector<Tensor> saved;
    Tape tape;
  };

  explicit Segment(int input_count);

  /// Returns the number of its first result. These two throw InvalidArgument for a value that is
  /// not yet defined.
  int add_step(Step step);
  /// The output is dense, with its axes in that order, the outermost first.
  void add_output(int value, const Shape& axes);

  int input_count() const { return input_count_; }
  int output_count() const { return static_cast<int>(outputs_.size()); }
  int output_value(int index) const { return outputs_[index].first; }

  /// `wanted` tells which inputs get a gradient.
  Forward forward(std::vector<Tensor> inputs, const std::vector<bool>& wanted) const;
  /// `saved` has the inputs, then what forward saved, and each is let go after its last use. Any of
  /// the outputs' `grads`, and so of the inputs' gradients, may be undefined.
  std::vector<Tensor> backward(const Tape& tape, std::vector<Tensor> saved,
                               const std::vector<Tensor>& grads) const;

 private:
  class ForwardPass;
  class BackwardPass;

  void check_value(int value) const;

  int input_count_;
  std::vector<Step> steps_;
  std::vector<std::pair<int, Shape>> outputs_;
  /// For each value, the last step that takes it. An output's is past the end.
  std::vector<int> last_use_;
};

}  // namespace tenfuse::python
