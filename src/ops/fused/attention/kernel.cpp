// From a problem to the descriptors of a backend's attention kernels.

#include <algorithm>
#include <cmath>

#include "backend/dispatch.hpp"
#include "core/arithmetic.hpp"
#include "core/layout.hpp"
#include "expr/program_data.hpp"
#include "expr/slopes.hpp"
#include "ops/core/launch.hpp"
#include "ops/fused/attention/problem.hpp"
#include "tenfuse/attention_descriptors.hpp"

namespace tenfuse::attention {
namespace {

constexpr int64_t kLargestKernelSize = int64_t{1} << 30;

/// `x` broadcast to `shape`; a view with no storage if it is undefined.
View view_of(const Tensor& x, const Shape& shape) {
  if (!x.defined()) return {};
  return {x.storage().get(), x.byte_offset(), x.dtype(), shape,
          broadcast_strides(x.shape(), x.strides(), shape)};
}

View view_of(const Tensor& x) {
  if (!x.defined()) return {};
  return {x.storage().get(), x.byte_offset(), x.dtype(), x.shape(), x.strides()};
}

View without_axis(View view, int64_t axis) {
  view.shape.erase(axis);
  view.strides.erase(axis);
  return view;
}

View per_sequence(const Tensor& x, int64_t batch) {
  if (!x.defined()) return {};
  return {
      x.storage().get(), x.byte_offset(), x.dtype(), {batch}, {x.size() > 1 ? x.strides()[0] : 0}};
}

std::vector<Operand> operands_of(const ScoreFunction& function, const Problem& problem) {
  const Shape scores = problem.scores();
  std::vector<Operand> operands(function.arguments.size());
  for (size_t i = 1; i < operands.size(); ++i) {
    const auto& [kind, axis, number, tensor] = function.arguments[i];
    if (kind == Argument::Kind::Coordinate) {
      Shape shape = Shape::filled(4 - axis, 1);
      shape[0] = scores[axis];
      operands[i] = positions(shape, problem.query.device());
    } else if (kind == Argument::Kind::Number) {
      operands[i] = number;
    } else {
      operands[i] = kind == Argument::Kind::Strided ? tensor : toeplitz(tensor, scores[kQueries]);
    }
  }
  return operands;
}

/// A ScoreProgram's lists, and the tensors that they point to.
class ProgramArguments {
 public:
  ScoreProgram bind(const Problem& problem, const Program& program, std::vector<Operand> operands) {
    if (!fits_a_kernel(program)) {
      fail<InvalidArgument>(problem.op, "a function reads at most ", kMaxInputs, " tensors and ",
                            kMaxScalars, " numbers, and this needs ", program.inputs().size(),
                            " and ", program.scalars().size());
    }
    operands_ = std::move(operands);
    const Shape scores = problem.scores();
    for (const ProgramArgument& input : program.inputs()) {
      inputs_.push_back(input.source == InputSource::Accumulator
                            ? View{nullptr, 0, input.dtype, scores, Strides::filled(4, 0)}
                            : view_of(operands_[input.operand].tensor(), scores));
    }
    for (const ProgramArgument& scalar : program.scalars()) {
      const Scalar& number = scalars_.emplace_back(operands_[scalar.operand].number());
      if (scalar.dtype == DType::Int32 && !std::in_range<int32_t>(number.to_int64())) {
        fail<InvalidArgument>(problem.op, number,
                              " does not fit in int32; convert the tensor to int64");
      }
    }
    return {program, inputs_, scalars_};
  }

 private:
  std::vector<Operand> operands_;
  std::vector<View> inputs_;
  std::vector<Scalar> scalars_;
};

Program score_program(const Expr& value, Operands operands, bool with_slope) {
  const auto compiled = [&](Results results) -> Program {
    return program_for(Formula(std::move(results)), operands, DType::Float32);
  };
  Program program = compiled({{value, DType::Float32}});
  if (!with_slope) return program;
  const std::map<int, Expr> slope = slopes(program, bit(0));
  return compiled({{value, DType::Float32}, {slope.empty() ? 0 : slope.at(0), DType::Float32}});
}

/// An AttentionDesc, and all that it points to but the problem's tensors.
class Description {
 public:
  Description(const Problem& problem, const AttentionSaved& results, bool for_backward)
      : desc_{.op = problem.op,
              .query = view_of(problem.query),
              .key = view_of(problem.key),
              .value = view_of(problem.value),
              .scale = problem.scale,
              .output = view_of(results.output),
              .statistics = view_of(results.statistics)} {
    const bool is_usual = problem.scale > 0 && std::isnormal(static_cast<float>(problem.scale));
    if (problem.score_mod || !is_usual) {
      const ScoreFunction function = problem.score_mod.value_or(ScoreFunction{});
      const std::vector<Operand> operands = operands_of(function, problem);
      desc_.score_mod =
          score_.bind(problem, score_program(function.value, operands, for_backward), operands);
    }
    describe_masking(problem);
    if (problem.dropout.seed.defined()) {
      const std::vector<Operand> operands =
          problem.dropout.operands(problem.scores(), problem.grid().whole());
      desc_.keep = keep_.bind(problem, program_for(Dropout::formula(), operands), operands);
      desc_.keep_scale = problem.dropout.gain();
    }
  }

  const AttentionDesc& desc() const { return desc_; }

 private:
  void describe_masking(const Problem& problem) {
    const Masking& masking = problem.masking;
    const Shape scores = problem.scores();
    const int64_t batch = scores[kBatch], groups = problem.key.shape()[kHeads];
    desc_.causal = masking.causal;
    desc_.kv_start = per_sequence(masking.kv_start, batch);
    desc_.kv_length = per_sequence(masking.kv_length, batch);
    if (masking.causal) desc_.q_offset = per_sequence(masking.q_offset, batch);
    if (!masking.function) return;
    const std::vector<Operand> operands = operands_of(*masking.function, problem);
    const Formula formula(Result{masking.function->value, DType::Bool});
    desc_.mask_mod = mask_.bind(problem, program_for(formula, operands), operands);
    seen_ = masking.seen_by(groups);
    desc_.seen = without_axis(view_of(seen_, {batch, groups, 1, scores[kKeys]}), kQueries);
    if (masking.kv_start.defined()) return;
    desc_.blocks =
        view_of(masking.blocks, {batch, scores[kHeads], ceil_div(scores[kQueries], kAttentionBlock),
                                 ceil_div(scores[kKeys], kAttentionBlock)});
  }

  AttentionDesc desc_;
  ProgramArguments score_;
  ProgramArguments mask_;
  ProgramArguments keep_;
  Tensor seen_;
};

}  // namespace

bool has_kernel(const Problem& problem) {
  const auto fits = [](const Tensor& x) {
    return x.size() > 0 && std::ranges::max(x.shape()) <= kLargestKernelSize;
  };
  return problem.query.dtype() != DType::Float64 && fits(problem.query) && fits(problem.value) &&
         backend_for(problem.query.device())
             .supports(AttentionDesc{.query = view_of(problem.query),
                                     .key = view_of(problem.key),
                                     .value = view_of(problem.value)});
}

void kernel_forward(const Problem& problem, const AttentionSaved& results) {
  dispatch(Description(problem, results, false).desc());
}

void kernel_backward(const Problem& problem, const AttentionSaved& saved, const Upstream& grads,
                     Targets targets) {
  const Description forward(problem, saved, true);
  dispatch(AttentionBackwardDesc{.forward = forward.desc(),
                                 .grad = view_of(grads.output),
                                 .grad_lse = view_of(grads.lse),
                                 .d_query = view_of(targets[0]),
                                 .d_key = view_of(targets[1]),
                                 .d_value = view_of(targets[2])});
}

}  // namespace tenfuse::attention
