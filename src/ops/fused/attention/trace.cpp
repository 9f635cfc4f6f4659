#include "ops/fused/attention/trace.hpp"

#include <algorithm>
#include <optional>
#include <unordered_set>

#include "expr/compile.hpp"
#include "ops/core/check.hpp"
#include "ops/fused/attention/score_function.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse {
namespace attention {
namespace {

using Kind = ExprNode::Kind;

/// The trace of the function that this thread is in.
thread_local Trace* current = nullptr;

class Tracing {
 public:
  explicit Tracing(Trace& trace) : outer_(std::exchange(current, &trace)) {}
  Tracing(const Tracing&) = delete;
  Tracing& operator=(const Tracing&) = delete;
  ~Tracing() { current = outer_; }

 private:
  Trace* outer_;
};

void check_trace(const char* op, const Trace& trace, std::span<const Expr> parameters) {
  std::vector<Expr> roots = {trace.value};
  for (const Load& load : trace.loads)
    roots.insert(roots.end(), load.indices.begin(), load.indices.end());
  int operations = 0;
  for_each_node(roots, [&](const ExprNode& node) {
    operations += node.arguments.empty() ? 0 : 1;
    if (node.kind != Kind::Operand) return;
    const size_t load = node.operand - Trace::kFirstLoad;
    const bool is_own =
        node.operand < Trace::kFirstLoad
            ? &parameters[node.operand].node() == &node
            : load < trace.loads.size() && &trace.loads[load].element.node() == &node;
    if (!is_own) {
      fail<InvalidArgument>(op, "a function uses a value that is not computed from its own ",
                            "arguments; read a tensor with `at`, inside the function");
    }
  });
  if (operations > kMaxExprNodes) {
    fail<InvalidArgument>(op, "a function has ", operations, " operations; the limit is ",
                          kMaxExprNodes);
  }
}

template <class Call>
Trace run(const char* op, Call call) {
  const auto parameters = operands<Trace::kFirstLoad>();
  Trace trace;
  const Tracing tracing(trace);
  trace.value = std::apply(call, parameters);
  check_trace(op, trace, parameters);
  return trace;
}

bool is_binary(const ExprNode& node, BinaryOp op) {
  return node.kind == Kind::Binary && node.binary == op;
}

bool is_cast_to_bool(const ExprNode& node) {
  return node.kind == Kind::Cast && node.dtype == DType::Bool;
}

bool is_causal(const ExprNode& node) {
  const bool query_first = is_binary(node, BinaryOp::GreaterEqual);
  if (!query_first && !is_binary(node, BinaryOp::LessEqual)) return false;
  return Trace::axis_of(node.arguments[query_first ? 0 : 1].node()) == kQueries &&
         Trace::axis_of(node.arguments[query_first ? 1 : 0].node()) == kKeys;
}

/// Lists the terms of a conjunction, each once. `value` is a bool.
void split(const Expr& value, std::unordered_set<const ExprNode*>& seen, std::vector<Expr>& terms) {
  const ExprNode& node = value.node();
  if (!seen.insert(&node).second) return;
  if (is_binary(node, BinaryOp::BitwiseAnd)) {
    for (const Expr& argument : node.arguments) split(argument, seen, terms);
  } else if (is_cast_to_bool(node) && is_causal(node.arguments[0].node())) {
    terms.push_back(node.arguments[0]);
  } else {
    terms.push_back(value);
  }
}

}  // namespace

int Trace::axis_of(const ExprNode& node) {
  const bool is_index =
      node.kind == Kind::Operand && node.operand >= kFirstIndex && node.operand < kFirstLoad;
  return is_index ? node.operand - kFirstIndex : -1;
}

const Load* Trace::load_of(const ExprNode& node) const {
  const bool is_load = node.kind == Kind::Operand && node.operand >= kFirstLoad;
  return is_load ? &loads[node.operand - kFirstLoad] : nullptr;
}

std::vector<Tensor> Trace::tensors() const {
  std::vector<Tensor> list;
  list.reserve(loads.size());
  for (const Load& load : loads) list.push_back(load.tensor);
  return list;
}

Trace trace(const char* op, const ScoreMod& function) { return run(op, function); }

Trace trace(const char* op, const MaskMod& function) {
  Trace mask =
      run(op, [&](const Expr& /*score*/, const auto&... indices) { return function(indices...); });
  std::vector<OperandType> types(Trace::kFirstLoad, {.dtype = DType::Int64});
  for (const Load& load : mask.loads) types.push_back({.dtype = load.tensor.dtype()});
  if (const DType dtype = Typing(types)(mask.value).dtype; dtype != DType::Bool)
    fail<DTypeMismatch>(op, "mask_mod returns ", dtype, "; it must return a bool");
  return mask;
}

bool is_true(const Expr& value) {
  const ExprNode& node = value.node();
  if (is_cast_to_bool(node)) return is_true(node.arguments[0]);
  return node.kind == Kind::Constant && node.constant.to_double() == 1;
}

bool take_causal(Trace& mask) {
  std::unordered_set<const ExprNode*> seen;
  std::vector<Expr> terms;
  split(mask.value, seen, terms);
  bool causal = false;
  std::optional<Expr> rest;
  for (const Expr& term : terms) {
    if (is_causal(term.node())) {
      causal = true;
    } else if (!is_true(term)) {
      rest = rest ? *rest & term : term;
    }
  }
  mask.value = rest.value_or(true);
  return causal;
}

}  // namespace attention

Expr at(const Tensor& tensor, const std::vector<Expr>& indices) {
  constexpr const char* kOp = "at";
  attention::Trace* trace = attention::current;
  if (trace == nullptr) fail<InvalidArgument>(kOp, "call it inside a score_mod or a mask_mod");
  check_defined(kOp, {tensor});
  if (std::ssize(indices) != tensor.ndim()) {
    fail<ShapeMismatch>(kOp, "the tensor is ", tensor.shape(), ", and has ", indices.size(),
                        " indices; it needs one for each axis");
  }
  const auto address = [](const Expr& index) { return &index.node(); };
  for (const attention::Load& load : trace->loads) {
    if (&load.tensor.state() == &tensor.state() &&
        std::ranges::equal(load.indices, indices, {}, address, address))
      return load.element;
  }
  const Expr element =
      Expr::operand(attention::Trace::kFirstLoad + static_cast<int>(trace->loads.size()));
  trace->loads.push_back({tensor, indices, element});
  return element;
}

}  // namespace tenfuse
