// Norms, embeddings, dropout and the losses.

#include "bindings.hpp"
#include "tenfuse/ops/dropout.hpp"
#include "tenfuse/ops/embedding.hpp"
#include "tenfuse/ops/norm.hpp"

namespace tenfuse::python {
namespace {

Tensor class_loss(const Tensor& logits, const Tensor& target, Reduction reduction,
                  const Tensor& weight, int64_t ignore_index, double label_smoothing) {
  return cross_entropy(logits, target, {reduction, weight, ignore_index, label_smoothing});
}

Tensor binary_loss(const Tensor& logits, const Tensor& target, Reduction reduction,
                   const Tensor& weight, const Tensor& pos_weight) {
  return binary_cross_entropy_with_logits(logits, target, {reduction, weight, pos_weight});
}

void bind_losses(nb::module_& module) {
  define(module, "cross_entropy", &class_loss, "logits"_a, "target"_a, "reduction"_a = "mean",
         nb::kw_only(), "weight"_a = nb::none(), "ignore_index"_a = -100, "label_smoothing"_a = 0.0,
         "`-log_softmax(logits)[target]`, with the classes along axis 1 (axis 0 of a vector).\n"
         "`reduction` is \"mean\", \"sum\" or \"none\". `weight` has one entry for each class. A\n"
         "target of `ignore_index` does not count, and another bad class raises IndexOutOfRange.\n"
         "`label_smoothing` is the share of each target that is spread over all classes.\n"
         "A floating `target` has the shape of `logits`, and holds each class's probability.");
  define(module, "mse_loss", &mse_loss, "x"_a, "target"_a, "reduction"_a = "mean",
         "`(x - target) ** 2`, for two tensors of one shape, reduced as in `cross_entropy`.");
  define(
      module, "binary_cross_entropy_with_logits", &binary_loss, "logits"_a, "target"_a,
      "reduction"_a = "mean", nb::kw_only(), "weight"_a = nb::none(), "pos_weight"_a = nb::none(),
      "The cross-entropy of `sigmoid(logits)` against `target`, of the same shape, with no\n"
      "overflow. `weight` scales each term, and `pos_weight` its positive part; both broadcast.");
}

}  // namespace

void bind_transformer(nb::module_& module) {
  define(module, "layer_norm", &layer_norm, "x"_a, "normalized_shape"_a, "weight"_a = nb::none(),
         "bias"_a = nb::none(), "eps"_a = 1e-5,
         "`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axes, whose sizes\n"
         "are `normalized_shape`, in one kernel.");
  define(module, "rms_norm", &rms_norm, "x"_a, "normalized_shape"_a, "weight"_a = nb::none(),
         "eps"_a = nb::none(),
         "`x / sqrt(mean(x ** 2) + eps) * weight`, as for `layer_norm`. `eps` defaults to the\n"
         "epsilon of the `compute_type`.");
  define(module, "embedding", &embedding, "indices"_a, "weight"_a, "padding_idx"_a = nb::none(),
         "The rows `indices` of the matrix `weight`. Row `padding_idx` gets no gradient. An index\n"
         "outside the table raises IndexOutOfRange.");
  define(module, "dropout", &dropout, "x"_a, "p"_a = 0.5, "training"_a = true, nb::kw_only(),
         "generator"_a = nb::none(),
         "Zeroes the elements where `rand` would draw less than `p`, and divides the others by\n"
         "`1 - p`. Backward draws the numbers again. Unless `training`, it is `x` itself.");
  bind_losses(module);
}

}  // namespace tenfuse::python
