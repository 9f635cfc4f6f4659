// Each of a token's choices becomes a row, and the rows are sorted by expert. The routing weight
// rides in the up projection's epilogue, so a token's result is the plain sum of its rows.

#include <limits>

#include "expr/activation.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/narrowed.hpp"
#include "ops/fused/experts/groups.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/experts.hpp"
#include "tenfuse/ops/experts_steps.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/reduce.hpp"
#include "tenfuse/ops/sorting.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace mixture {
namespace {

using autograd::Backward;
using autograd::Gradients;

constexpr const char* kOp = "moe";
constexpr int64_t kMostRows = std::numeric_limits<int32_t>::max();

enum Input : uint8_t { X, WGate, WUp, WDown, Ids, Weights, Count };
enum Kept : uint8_t { Order, Places, Ends, Gate, Up, Hidden, KeptCount };

Shape with_last(Shape shape, int64_t size) {
  shape[-1] = size;
  return shape;
}

void validate(std::span<const Tensor> in) {
  if (in.size() != Count) fail<InvalidArgument>(kOp, "it takes six tensors");
  const std::vector<Operand> all(in.begin(), in.end());
  check_defined(kOp, all);
  common_device(kOp, all);
  check_floating(kOp, in[X]);
  const Shape &x = in[X].shape(), &gate = in[WGate].shape(), &down = in[WDown].shape();
  if (x.empty() || gate.size() != 3 || down.size() != 3 || gate[0] == 0 || gate[2] != x[-1] ||
      down[0] != gate[0] || down[2] != gate[1]) {
    fail<ShapeMismatch>(kOp, "x is ", x, ", w_gate ", gate, " and w_down ", down,
                        "; they must be [..., D], [experts, H, D] and [experts, N, H], with at ",
                        "least one expert");
  }
  check_same_shape(kOp, "w_up", in[WUp], gate);
  check_weight_dtype(kOp, "w_gate", in[WGate], in[X]);
  check_weight_dtype(kOp, "w_up", in[WUp], in[X]);
  check_weight_dtype(kOp, "w_down", in[WDown], in[X]);
  check_index_dtype(kOp, "expert_ids", in[Ids]);
  if (in[Ids].ndim() == 0 || with_last(in[Ids].shape(), x[-1]) != x) {
    fail<ShapeMismatch>(kOp, "x is ", x, " and expert_ids ", in[Ids].shape(),
                        "; they may differ only in their last axis");
  }
  if (in[Ids].size() > kMostRows)
    fail<InvalidArgument>(kOp, "it takes at most ", kMostRows, " ids");
  check_floating(kOp, in[Weights]);
  check_same_shape(kOp, "expert_weights", in[Weights], in[Ids].shape());
}

Tensor as_rows(const Tensor& x) {
  return reshape(x, {x.shape().range(0, x.ndim() - 1).numel(), x.shape()[-1]});
}

Tensor rows_at(const Tensor& x, const Tensor& index) {
  return gather_along(kOp, x, 0, spread_indices(kOp, x, 0, index));
}

/// `spread` and `combine` are each other's gradient, so neither needs a scatter.
struct Routing {
  /// For each row, which choice it is; for each choice, [tokens, top_k], its row.
  Tensor order;
  Tensor places;
  Tensor ends;

  static Routing of(const Tensor& expert_ids, int64_t experts) {
    const Tensor ids = flatten(expert_ids), order = argsort(ids);
    const Formula& count = cached_formula([] {
      const Expr is_at_most = Expr::operand(0) <= Expr::operand(1);
      return Result{is_at_most.astype(DType::Int32), DType::Int32, ReduceAxis::Columns};
    });
    const Tensor ends = apply_map(kOp, count, {ids, positions({experts, 1}, ids.device())})[0];
    return {order, reshape(argsort(order), as_rows(expert_ids).shape()), flatten(ends)};
  }

  Tensor spread(const Tensor& tokens) const {
    const Tensor owners = floor_divide(order, std::max<int64_t>(places.shape()[1], 1));
    return recorded<&Routing::combine>(rows_at(tokens.detach(), owners), tokens);
  }

  Tensor combine(const Tensor& rows) const {
    const Tensor chosen = rows_at(rows.detach(), flatten(places));
    const Shape shape = {places.shape()[0], places.shape()[1], rows.shape()[1]};
    return recorded<&Routing::spread>(sum(reshape(chosen, shape), 1), rows);
  }

  Tensor column_of(const Tensor& choices) const {
    return rows_at(reshape(choices, {choices.size(), 1}), order);
  }

 private:
  template <Tensor (Routing::*kTranspose)(const Tensor&) const>
  Tensor recorded(const Tensor& y, const Tensor& x) const {
    return autograd::record(kOp, y, {x}, {order, places}, [](const Backward& step) {
      return Gradients{(Routing{step.saved[0], step.saved[1], {}}.*kTranspose)(step.grad())};
    });
  }
};

/// Of the up projection, the gate and the routing weight. With `keep`, the first is a result too.
const Formula& gating(const ActivationFunction& activation, DType dtype, bool keep = false) {
  const auto make = [](const ActivationForm& form, DType dtype, bool keep) {
    const auto [up, gate, weight] = operands<3>();
    Results results = {{activate(form, gate, dtype, 3) * up * weight, dtype}};
    if (keep) results.push_back({up, dtype});
    return results;
  };
  return cached_formula(make, activation.form(), dtype, keep);
}

std::vector<Tensor> run(std::span<const Tensor> in, const ActivationFunction& activation,
                        bool keep) {
  validate(in);
  const auto guard = no_grad();
  const int64_t experts = in[WGate].shape()[0];
  check_indices("moe: an expert id", in[Ids], experts);
  const Routing routing = Routing::of(in[Ids], experts);
  const Groups groups(kOp, routing.ends);
  Tensor x = routing.spread(as_rows(in[X]));
  const Tensor gate = groups.matmul(x, matrix_transpose(in[WGate]));
  const std::vector<Tensor> hidden = groups.gemm(
      std::exchange(x, {}), matrix_transpose(in[WUp]), gating(activation, gate.dtype(), keep),
      with_numbers({gate, routing.column_of(in[Weights])}, activation));
  const Tensor y = reshape(routing.combine(groups.matmul(hidden[0], matrix_transpose(in[WDown]))),
                           with_last(in[X].shape(), in[WDown].shape()[1]));
  if (!keep) return {y};
  return {y, routing.order, routing.places, routing.ends, gate, hidden[1], hidden[0]};
}

std::vector<Tensor> gradients(const Tensor& grad, std::span<const Tensor> inputs,
                              std::span<const Tensor> kept, const ActivationFunction& activation,
                              const std::vector<bool>& wanted) {
  validate(inputs);
  const DType dtype = inputs[X].dtype();
  check_same_shape(kOp, "grad", grad, with_last(inputs[X].shape(), inputs[WDown].shape()[1]));
  check_same_dtype(kOp, "grad", grad, dtype);
  const bool has_kept = kept.size() == KeptCount;
  const Routing routing = has_kept ? Routing{kept[Order], kept[Places], kept[Ends]}
                                   : Routing::of(inputs[Ids], inputs[WGate].shape()[0]);
  const Groups groups(kOp, routing.ends);
  const bool reads_x = !has_kept || wanted.at(WGate) || wanted.at(WUp);
  const Tensor x = reads_x ? routing.spread(as_rows(inputs[X])) : Tensor();
  const auto projection = [&](Kept which, Input weight) {
    return has_kept ? kept[which] : groups.matmul(x, matrix_transpose(inputs[weight]));
  };
  const std::vector<Operand> terms = with_numbers(
      {projection(Up, WUp), projection(Gate, WGate), routing.column_of(inputs[Weights])},
      activation);
  const Formula& formula = gating(activation, dtype);

  std::vector<Tensor> d(Count);
  Tensor d_y = routing.spread(as_rows(grad));
  if (wanted.at(WDown))
    d[WDown] =
        groups.wgrad(d_y, has_kept ? kept[Hidden] : apply_map(kOp, formula, terms)[0], dtype);
  const Mask mask = bit(0, wanted.at(X) || wanted.at(WUp)) |
                    bit(1, wanted.at(X) || wanted.at(WGate)) | bit(2, wanted.at(Weights));
  if (mask == 0) return d;
  const Gradients d_terms = map_gradients(
      kOp, formula, terms, groups.matmul(std::exchange(d_y, {}), inputs[WDown]), mask);
  // An activation that ignores its argument leaves the gate no gradient.
  const Tensor &d_up = d_terms[0], &d_gate = d_terms[1];
  if (wanted.at(WUp)) d[WUp] = groups.wgrad(d_up, x, dtype);
  if (wanted.at(WGate) && d_gate.defined()) d[WGate] = groups.wgrad(d_gate, x, dtype);
  if (wanted.at(X)) {
    const Tensor rows = groups.matmul(
        d_up, inputs[WUp], d_gate.defined() ? groups.matmul(d_gate, inputs[WGate]) : Tensor());
    d[X] = reshape(routing.combine(rows), inputs[X].shape());
  }
  if (wanted.at(Weights))
    d[Weights] = reshape(rows_at(d_terms[2], flatten(routing.places)), inputs[Weights].shape());
  return d;
}

}  // namespace
}  // namespace mixture

std::vector<Tensor> steps::moe_forward(std::span<const Tensor> inputs,
                                       const ActivationFunction& activation) {
  return mixture::run(inputs, activation, true);
}

std::vector<Tensor> steps::moe_backward(const Tensor& grad, std::span<const Tensor> inputs,
                                        std::span<const Tensor> kept,
                                        const ActivationFunction& activation,
                                        const std::vector<bool>& wanted) {
  return mixture::gradients(grad, inputs, kept, activation, wanted);
}

Tensor moe(const Tensor& x, const Tensor& w_gate, const Tensor& w_up, const Tensor& w_down,
           const Tensor& expert_ids, const Tensor& expert_weights,
           const ActivationFunction& activation) {
  const std::vector<Tensor> inputs = {
      x, narrowed(w_gate, x), narrowed(w_up, x), narrowed(w_down, x), expert_ids, expert_weights};
  return record_step(mixture::kOp, inputs,
                     mixture::run(inputs, activation, autograd::any_tracked(inputs)), activation,
                     steps::moe_backward);
}

}  // namespace tenfuse
