#include "tenfuse/ops/fused.hpp"

#include <algorithm>

#include "ops/core/apply_gemm.hpp"
#include "ops/core/number_range.hpp"
#include "ops/fused/epilogue_state.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

void check_limits(int arity, const std::vector<Expr>& results) {
  constexpr const char* kOp = "Epilogue";
  if (arity < 1 || arity > kMaxFusedOperands + 1) {
    fail<InvalidArgument>(kOp, "the function takes ", arity,
                          " arguments; it needs at least one, and at most ", kMaxFusedOperands,
                          " operands beside the accumulator");
  }
  if (results.empty() || results.size() > kMaxFusedResults) {
    fail<InvalidArgument>(kOp, "the function returns ", results.size(),
                          " results; it must return 1 to ", kMaxFusedResults);
  }
  int operations = 0;
  int constants = 0;
  for_each_node(results, [&](const ExprNode& node) {
    operations += node.arguments.empty() ? 0 : 1;
    constants += node.kind == ExprNode::Kind::Constant ? 1 : 0;
    if (node.kind == ExprNode::Kind::Operand && node.operand >= arity) {
      fail<InvalidArgument>(kOp, "the function reads operand ", node.operand, " of ", arity,
                            "; use only its own arguments");
    }
  });
  if (operations > kMaxExprNodes || constants > kMaxScalars) {
    fail<InvalidArgument>(kOp, "the function has ", operations, " operations and ", constants,
                          " numbers; the limits are ", kMaxExprNodes, " and ", kMaxScalars,
                          ", so split it over several calls");
  }
}

bool is_reduced(const Expr& result) { return result.node().kind == ExprNode::Kind::Reduce; }
bool drops_axis(const Expr& result) { return is_reduced(result) && !result.node().keepdims; }

void check_reduced_axis(const ProgramCall& call, const ExprNode& node) {
  if (call.shape.size() < -node.axis) {
    fail<InvalidArgument>(call.op, "the function reduces axis ", node.axis, " of ", call.shape,
                          ", which has none");
  }
  const bool is_extreme = node.reduction == ReduceOp::Max || node.reduction == ReduceOp::Min;
  if (is_extreme && call.shape[node.axis] == 0) {
    fail<InvalidArgument>(call.op, "axis ", node.axis, " of ", call.shape,
                          " is empty, and so has no ", name(node.reduction));
  }
}

ProgramCall map_call(const char* op, const Formula& formula, std::vector<Operand> operands) {
  const Device device = common_device(op, operands);
  const Shape shape = broadcast_shape(op, operands);
  check_numbers(op, formula, operands);
  const Program& program = program_for(formula, operands);
  return {op, program, shape, device, std::move(operands)};
}

std::vector<Tensor> results_of(const detail::EpilogueState& state, const ProgramCall& call) {
  std::vector<Tensor> results = apply_call(call);
  results.resize(state.traced.size());
  for (size_t i = 0; i < results.size(); ++i) results[i] = state.as_result(i, results[i]);
  return results;
}

}  // namespace

Results as_results(const std::vector<Expr>& values) {
  Results results;
  for (const Expr& value : values) {
    const ExprNode& node = value.node();
    const ReduceAxis axis = node.axis == -1 ? ReduceAxis::Columns : ReduceAxis::Rows;
    results.push_back(is_reduced(value) ? Result{node.arguments[0], {}, axis, node.reduction}
                                        : Result{value});
  }
  return results;
}

detail::EpilogueState::EpilogueState(int arity, const std::vector<Expr>& results)
    : arity(arity),
      traced(results),
      formula(as_results(hoist_constants(results, arity, numbers))) {}

std::vector<Operand> detail::EpilogueState::complete(const char* op, std::span<const Operand> given,
                                                     bool after_gemm) const {
  const int expected = after_gemm ? arity - 1 : arity;
  if (std::ssize(given) != expected) {
    fail<InvalidArgument>(op, "the function takes ", after_gemm ? "the accumulator and " : "",
                          expected, " operands, but ", given.size(), " were given");
  }
  if (expected > kMaxFusedOperands) {
    fail<InvalidArgument>(op, expected, " operands were given; the limit is ", kMaxFusedOperands);
  }
  check_defined(op, given);
  std::vector<Operand> all(given.begin(), given.end());
  all.insert(all.end(), numbers.begin(), numbers.end());
  return all;
}

ProgramCall detail::EpilogueState::call(const Tensor& a, const Tensor& b,
                                        std::span<const Operand> given) const {
  const char* op = a.defined() ? "fused_matmul" : "fused_map";
  std::vector<Operand> operands = complete(op, given, a.defined());
  ProgramCall call = a.defined() ? gemm_call(op, a, b, formula, operands)
                                 : map_call(op, formula, std::move(operands));
  for (const Expr& result : traced) {
    if (!is_reduced(result)) continue;
    check_reduced_axis(call, result.node());
    call.reduces_each_matrix = true;
  }
  return call;
}

Tensor detail::EpilogueState::as_result(size_t index, const Tensor& output) const {
  return drops_axis(traced[index]) ? squeeze(output, traced[index].node().axis) : output;
}

Tensor detail::EpilogueState::as_output(size_t index, const Tensor& result) const {
  if (!result.defined() || !drops_axis(traced[index])) return result;
  return expand_dims(result, traced[index].node().axis);
}

bool detail::EpilogueState::has_reduced_result() const {
  return std::ranges::any_of(traced, is_reduced);
}

Epilogue::Epilogue(int arity, const std::vector<Expr>& results) {
  check_limits(arity, results);
  state_ = std::make_shared<const detail::EpilogueState>(arity, results);
}

int Epilogue::arity() const { return state_->arity; }
int Epilogue::result_count() const { return static_cast<int>(state_->traced.size()); }

std::vector<Tensor> Epilogue::matmul(const Tensor& a, const Tensor& b,
                                     std::span<const Operand> operands) const {
  check_defined("fused_matmul", {a, b});
  return results_of(*state_, state_->call(a, b, operands));
}

std::vector<Tensor> Epilogue::map(std::span<const Operand> operands) const {
  return results_of(*state_, state_->call({}, {}, operands));
}

Tensor detail::only_result(const char* op, std::vector<Tensor> results) {
  if (results.size() != 1) {
    fail<InvalidArgument>(op, "the Epilogue has ", results.size(),
                          " results; call its matmul or map");
  }
  return std::move(results[0]);
}

}  // namespace tenfuse
