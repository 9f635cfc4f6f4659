#include "tenfuse/ops/fused.hpp"

#include "ops/core/apply_gemm.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/fused/epilogue_state.hpp"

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

}  // namespace

Results as_results(const std::vector<Expr>& values) {
  Results results;
  for (const Expr& value : values) results.push_back({value});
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

Epilogue::Epilogue(int arity, const std::vector<Expr>& results) {
  check_limits(arity, results);
  state_ = std::make_shared<const detail::EpilogueState>(arity, results);
}

int Epilogue::arity() const { return state_->arity; }
int Epilogue::result_count() const { return static_cast<int>(state_->traced.size()); }

std::vector<Tensor> Epilogue::matmul(const Tensor& a, const Tensor& b,
                                     std::span<const Operand> operands) const {
  return apply_gemm("fused_matmul", a, b, state_->formula,
                    state_->complete("fused_matmul", operands, true));
}

std::vector<Tensor> Epilogue::map(std::span<const Operand> operands) const {
  return apply_map("fused_map", state_->formula, state_->complete("fused_map", operands, false));
}

Tensor detail::only_result(const char* op, std::vector<Tensor> results) {
  if (results.size() != 1) {
    fail<InvalidArgument>(op, "the Epilogue has ", results.size(),
                          " results; call its matmul or map");
  }
  return std::move(results[0]);
}

}  // namespace tenfuse
