#include "ops/fused/epilogue_state.hpp"
#include "tenfuse/ops/layer_steps.hpp"

namespace tenfuse::steps {
namespace {

ProgramCall program_call(const FusedCall& fused) {
  ProgramCall call = fused.epilogue.state().call(fused.a, fused.b, fused.operands);
  if (fused.wanted.size() != fused.operands.size() + 2) {
    fail<InvalidArgument>(call.op, "wanted has ", fused.wanted.size(), " entries; it needs ",
                          fused.operands.size() + 2);
  }
  return call;
}

/// The input of `call` that has this index in `FusedCall::wanted`.
int input_of(const ProgramCall& call, int index) {
  return index < 2 ? call.a_index() + index : index - (call.a.defined() ? 1 : 2);
}

Mask wanted_of(const FusedCall& fused, const ProgramCall& call) {
  Mask wanted = 0;
  for (int i = 0; i < std::ssize(fused.wanted); ++i) {
    const bool is_tensor = i < 2 ? call.a.defined() : fused.operands[i - 2].is_tensor();
    wanted |= bit(input_of(call, i), fused.wanted[i] && is_tensor);
  }
  return wanted;
}

}  // namespace

std::vector<bool> backward_reads_results(const FusedCall& fused) {
  const ProgramCall call = program_call(fused);
  const Mask outputs = call.plan(wanted_of(fused, call)).outputs;
  std::vector<bool> reads(fused.epilogue.result_count());
  for (int i = 0; i < std::ssize(reads); ++i) reads[i] = contains(outputs, i);
  return reads;
}

FusedForward fused_forward(const FusedCall& fused) {
  const ProgramCall call = program_call(fused);
  std::vector<Tensor> outputs = forward(call, wanted_of(fused, call));
  for (int i = 0; i < fused.epilogue.result_count(); ++i)
    outputs[i] = fused.epilogue.state().as_result(i, outputs[i]);
  const auto first_kept = outputs.begin() + fused.epilogue.result_count();
  return {{outputs.begin(), first_kept}, {first_kept, outputs.end()}};
}

std::vector<Tensor> fused_backward(const FusedCall& fused, const FusedForward& forward,
                                   std::vector<Tensor> grads) {
  const auto guard = no_grad();
  const ProgramCall call = program_call(fused);
  const Mask wanted = wanted_of(fused, call);
  const SavedForBackward plan = call.plan(wanted);
  std::vector<Tensor> outputs = forward.results;
  outputs.insert(outputs.end(), forward.kept.begin(), forward.kept.end());
  if (outputs.size() != plan.forward.outputs().size() || grads.size() != forward.results.size() ||
      std::ssize(grads) != fused.epilogue.result_count())
    fail<InvalidArgument>(call.op, "the results, kept tensors or gradients are not this call's");
  for (size_t i = 0; i < grads.size(); ++i) {
    outputs[i] = fused.epilogue.state().as_output(i, outputs[i]);
    grads[i] = fused.epilogue.state().as_output(i, grads[i]);
  }
  const autograd::Gradients found =
      backward(call, plan, std::move(outputs), std::move(grads), wanted);
  std::vector<Tensor> gradients(fused.wanted.size());
  for (int i = call.a.defined() ? 0 : 2; i < std::ssize(gradients); ++i)
    gradients[i] = found[input_of(call, i)];
  return gradients;
}

}  // namespace tenfuse::steps
