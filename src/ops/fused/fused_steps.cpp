#include <algorithm>

#include "ops/core/apply_gemm.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/fused/epilogue_state.hpp"
#include "tenfuse/ops/layer_steps.hpp"

namespace tenfuse::steps {
namespace {

/// A call as a program and its operands, of which a product's accumulator is the first.
struct Resolved {
  const char* op;
  bool is_product;
  std::vector<Operand> operands;
  Shape shape{};
  std::optional<DType> accumulator{};
  Mask wanted = 0;
  std::optional<SavedForBackward> keeping{};

  explicit Resolved(const FusedCall& call)
      : op(call.a.defined() ? "fused_matmul" : "fused_map"),
        is_product(call.a.defined()),
        operands(call.epilogue.state().complete(op, call.operands, is_product)) {
    if (call.wanted.size() != call.operands.size() + 2) {
      fail<InvalidArgument>(op, "wanted has ", call.wanted.size(), " entries; it needs ",
                            call.operands.size() + 2);
    }
    shape = is_product ? check_matmul(op, call.a, call.b) : broadcast_shape(op, operands);
    if (is_product) {
      accumulator = matmul_dtype(call.a.dtype());
      operands.emplace(operands.begin());
      if (call.wanted[0] || call.wanted[1]) wanted = bit(0);
    }
    for (int i = 0; i < std::ssize(call.operands); ++i) {
      if (call.wanted[i + 2] && call.operands[i].is_tensor()) wanted |= bit(is_product ? i + 1 : i);
    }
    keeping = plan_saved(program_for(call.epilogue.state().formula, operands, accumulator), wanted);
  }
};

}  // namespace

std::vector<bool> backward_reads_results(const FusedCall& call) {
  const Mask outputs = Resolved(call).keeping->outputs;
  std::vector<bool> reads(call.epilogue.result_count());
  for (int i = 0; i < std::ssize(reads); ++i) reads[i] = contains(outputs, i);
  return reads;
}

FusedForward fused_forward(const FusedCall& call) {
  const auto guard = no_grad();
  const Resolved resolved(call);
  if (!resolved.is_product) return {call.epilogue.map(call.operands), {}};
  const std::vector<Tensor> outputs =
      gemm_keeping(resolved.op, call.a, call.b, call.epilogue.state().formula,
                   std::span(resolved.operands).subspan(1), *resolved.keeping);
  const auto first_kept = outputs.begin() + call.epilogue.result_count();
  return {{outputs.begin(), first_kept}, {first_kept, outputs.end()}};
}

std::vector<Tensor> fused_backward(const FusedCall& call, const FusedForward& forward,
                                   std::vector<Tensor> grads) {
  const auto guard = no_grad();
  const Resolved resolved(call);
  const std::span<const ProgramOutput> expected = resolved.keeping->forward.outputs();
  std::vector<Tensor> outputs = forward.results;
  outputs.insert(outputs.end(), forward.kept.begin(), forward.kept.end());
  if (outputs.size() != expected.size() || grads.size() != forward.results.size()) {
    fail<InvalidArgument>(resolved.op,
                          "the results, kept tensors or gradients are not this call's");
  }
  grads.resize(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    for (const Tensor& x : {outputs[i], grads[i]}) {
      if (!x.defined()) continue;
      check_same_shape(resolved.op, "a result or its gradient", x, resolved.shape);
      check_same_dtype(resolved.op, "a result or its gradient", x, expected[i].dtype);
    }
  }
  std::vector<Operand> all = resolved.operands;
  for (const std::vector<Tensor>& list : {outputs, grads, {call.a}})
    all.insert(all.end(), list.begin(), list.end());
  common_device(resolved.op, all);
  for (const Operand& operand : resolved.operands) {
    if (const Tensor* x = tensor_of(operand))
      check_broadcasts(resolved.op, "an operand", *x, resolved.shape);
  }

  const ProgramGradient gradient(resolved.op, *resolved.keeping, resolved.shape, resolved.operands,
                                 resolved.accumulator);
  const autograd::Gradients found =
      gradient(grads, gradient.to_save(resolved.operands, outputs), resolved.wanted);
  std::vector<Tensor> gradients(2);
  if (resolved.is_product && found[0].defined()) {
    std::ranges::copy(product_gradients(found[0], call.a, call.b, call.wanted[0], call.wanted[1]),
                      gradients.begin());
  }
  const auto first = found.begin() + (resolved.is_product ? 1 : 0);
  gradients.insert(gradients.end(), first, first + std::ssize(call.operands));
  return gradients;
}

}  // namespace tenfuse::steps
