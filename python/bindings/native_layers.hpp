#pragma once

// The ops that `tenfuse.torch` runs without Python, each as a forward step and a backward step.

#include <optional>
#include <string_view>
#include <vector>

#include "tenfuse/ops/activation.hpp"
#include "tenfuse/ops/attention.hpp"
#include "tenfuse/ops/fused.hpp"

namespace tenfuse::python {

/// What a call fixes beside its tensors. Each layer reads its own few.
struct LayerSettings {
  ActivationFunction activation{};
  /// A norm's `eps`, or a factor.
  double number = 0;
  std::optional<Epilogue> epilogue{};
  AttentionOptions attention{};
  DType dtype = DType::Float32;
  /// A permutation, or the one axis of a split.
  Shape axes{};
  /// Of a split's pieces. With none, it makes halves.
  std::vector<int64_t> sizes{};
};

/// One call of a layer, in either direction.
struct LayerCall {
  const LayerSettings& settings;
  /// An absent one is undefined.
  std::vector<Tensor> in{};
  /// For each input, whether it gets a gradient.
  std::vector<bool> wants{};
  /// Whether forward keeps what backward needs.
  bool keeps = false;
  /// The target of a reshape.
  Shape shape{};
  /// What forward gave: the results, then what it kept.
  std::vector<Tensor> out{};
  /// For each result. Only among several may one be undefined.
  std::vector<Tensor> grads{};
  /// The first input's gradient from its other users, for a layer that `accumulates`.
  Tensor earlier{};
};

/// The tensors whose elements backward reads, beside those that were kept. Of the others it needs
/// only the shape and the dtype.
struct Reads {
  std::vector<bool> inputs{};
  bool result = false;
};

struct NativeLayer {
  const char* name;
  std::vector<Tensor> (*forward)(const LayerCall&);
  /// A gradient for each input, which may have the shape and dtype of the result.
  std::vector<Tensor> (*backward)(const LayerCall&);
  /// Null for a layer that reads nothing. Its results may be views of its input.
  Reads (*reads)(const LayerCall&) = nullptr;
  /// Whether the last input is added to the result. `backward` gives no gradient for that one.
  bool has_residual = false;
  /// Whether `backward` adds `earlier` to the first gradient.
  bool accumulates = false;
};

/// Undoes `permute_dims(x, axes)`.
Tensor unpermuted(const Tensor& x, const Shape& axes);

/// Throws InvalidArgument for an unknown name.
const NativeLayer& native_layer(std::string_view name);

/// A linear layer with a low-rank adapter, in `lora.cpp`.
extern const NativeLayer kLora;

}  // namespace tenfuse::python
