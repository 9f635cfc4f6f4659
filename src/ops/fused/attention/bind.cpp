// Turns an analysed function into a kernel's, and computes the tensors that it then reads.

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "expr/slopes.hpp"
#include "ops/array/indexing.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/sum_to.hpp"
#include "ops/fused/attention/analysis.hpp"
#include "tenfuse/autograd.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::attention {
namespace {

using Kind = ExprNode::Kind;

/// The values that are computed before the kernel, each once.
class Precomputed {
 public:
  Precomputed(const Analysis& analysis, Grid& grid, std::optional<int64_t> first_query,
              const Tensor& q_offset)
      : analysis(analysis),
        grid(grid),
        first_query(first_query),
        q_offset(q_offset),
        diagonals_(grid.op(),
                   {grid.shape()[kBatch], grid.shape()[kHeads], 1,
                    grid.shape()[kQueries] + grid.shape()[kKeys] - 1},
                   grid.device()) {}

  /// It is shaped as an Argument of kind Diagonals if its form is Difference, else as a Strided.
  const Tensor& tensor_of(const Expr& expr) {
    if (const auto found = tensors_.find(&expr.node()); found != tensors_.end())
      return found->second;
    const Load* load = analysis.trace().load_of(expr.node());
    Tensor tensor = load != nullptr ? read(*load) : evaluate(expr);
    return tensors_.emplace(&expr.node(), std::move(tensor)).first->second;
  }

  const Analysis& analysis;
  Grid& grid;
  std::optional<int64_t> first_query;
  const Tensor& q_offset;

 private:
  Tensor evaluate(const Expr& expr);

  Tensor read(const Load& load) {
    const Expr* flat = analysis.flat_index(load);
    if (flat == nullptr) return view(load);
    const Tensor& table = load.tensor;
    const Tensor index = evaluate(*flat);
    const Tensor list = table.size() > 0
                            ? reshape(table, {-1})
                            : zeros({1}, {.dtype = table.dtype(), .device = table.device()});
    return reshape(gather_along(grid.op(), list, 0, reshape(index, {-1})), index.shape());
  }

  Tensor view(const Load& load) const {
    Tensor x = load.tensor;
    std::vector<int> axes;
    Shape shape = Shape::filled(4, 1);
    for (const Expr& index : load.indices) {
      const int axis = Trace::axis_of(index.node());
      const int64_t place = std::ssize(axes);
      if (axis < 0) {
        x = select(x, place, index.node().constant.to_int64());
        continue;
      }
      axes.push_back(axis);
      shape[axis] = grid.shape()[axis];
      const int64_t first = axis == kQueries ? first_query.value_or(0) : 0;
      if (x.shape()[place] != shape[axis]) x = slice(x, place, first, first + shape[axis]);
    }
    Shape order;
    for (int axis = 0; axis < 4; ++axis) {
      const auto found = std::ranges::find(axes, axis);
      if (found != axes.end()) order.push_back(found - axes.begin());
    }
    return reshape(permute_dims(x, order), shape);
  }

  /// One row, with a key for each diagonal.
  Grid diagonals_;
  std::unordered_map<const ExprNode*, Tensor> tensors_;
};

/// Builds one ScoreFunction. Its constants become arguments, so that none causes a recompile.
class Lowering {
 public:
  /// With `is_kernel`, `root` is the whole function; without, a part that is being precomputed.
  static ScoreFunction of(Precomputed& values, const Expr& root, bool is_kernel) {
    Lowering lowering(values, root, is_kernel);
    lowering.function_.value = lowering.lower(root).widened();
    return std::move(lowering.function_);
  }

 private:
  /// An index, or a difference of two, is an int64 that int32 holds. It stays one for as long as
  /// that changes no result, since GPUs compare and convert int64 slowly.
  struct Value {
    enum class Range : uint8_t { Any, Index, Difference };

    Expr expr;
    Range range = Range::Any;

    bool is_narrow() const { return range != Range::Any; }
    Expr widened() const { return is_narrow() ? expr.astype(DType::Int64) : expr; }
  };
  using Range = Value::Range;

  Lowering(Precomputed& values, const Expr& root, bool is_kernel)
      : values_(values),
        analysis_(values.analysis),
        root_(root),
        is_kernel_(is_kernel),
        by_diagonal_(!is_kernel && analysis_.facts(root).form == Form::Difference) {}

  const Value& lower(const Expr& expr) {
    if (const auto found = lowered_.find(&expr.node()); found != lowered_.end())
      return found->second;
    Value value = lower_new(expr);
    return lowered_.emplace(&expr.node(), std::move(value)).first->second;
  }

  bool is_input(const Expr& expr) const {
    if (analysis_.trace().load_of(expr.node()) != nullptr) return true;
    const Facts& facts = analysis_.facts(expr);
    if (is_kernel_) return facts.is_precomputed();
    if (&expr.node() == &root_.node()) return false;
    if (by_diagonal_ && facts.form != Form::Neither && facts.form != Form::Difference) return false;
    const bool is_smaller = analysis_.facts(root_).form == Form::Both && facts.form != Form::Both;
    return facts.is_cut || (facts.is_precomputed() && is_smaller);
  }

  Value lower_new(const Expr& expr) {
    const ExprNode& node = expr.node();
    if (is_input(expr)) {
      const bool skews = analysis_.facts(expr).form == Form::Difference && !by_diagonal_;
      return {function_.tensor(values_.tensor_of(expr),
                               skews ? Argument::Kind::Diagonals : Argument::Kind::Strided)};
    }
    if (const int axis = Trace::axis_of(node); axis >= 0) return index(axis);
    if (node.kind == Kind::Operand) return {expr};
    if (node.kind == Kind::Constant) return {function_.number(node.constant)};
    return operation(expr);
  }

  Value index(int axis) {
    const auto narrow = [&](int along) { return function_.coordinate(along).astype(DType::Int32); };
    if (axis < kQueries) return {narrow(axis), Range::Index};
    // Along the diagonals, the key stays at 0 and the query runs down from the last.
    if (axis == kKeys)
      return by_diagonal_ ? Value{Expr(0).astype(DType::Int64)} : Value{narrow(axis), Range::Index};
    const int64_t first = values_.first_query.value_or(0);
    Value query = {0, Range::Index};
    if (by_diagonal_) {
      const int64_t last = first + values_.grid.shape()[kQueries] - 1;
      query = {function_.number(last) - function_.coordinate(kKeys)};
    } else {
      query.expr = narrow(kQueries);
      if (values_.first_query) query.expr = query.expr + function_.number(first);
    }
    if (!values_.q_offset.defined()) return query;
    return {query.widened() + function_.tensor(values_.q_offset)};
  }

  Value operation(const Expr& expr) {
    const ExprNode& node = expr.node();
    const Facts& facts = analysis_.facts(expr);
    if (small_exponent(node))
      return {with_arguments(node, {lower(node.arguments[0]).widened(), node.arguments[1]})};
    if (const std::optional<Value> value = with_number(expr)) return *value;

    std::vector<Value> arguments;
    for (const Expr& argument : node.arguments) arguments.push_back(lower(argument));
    const auto rebuilt = [&](bool widen) {
      std::vector<Expr> list;
      list.reserve(arguments.size());
      for (const Value& argument : arguments)
        list.push_back(widen ? argument.widened() : argument.expr);
      return with_arguments(node, std::move(list));
    };
    if (node.kind == Kind::Cast && node.dtype == DType::Int64 && arguments[0].is_narrow())
      return arguments[0];
    if (std::ranges::all_of(arguments, &Value::is_narrow)) {
      const bool subtracts = node.kind == Kind::Binary && node.binary == BinaryOp::Subtract &&
                             std::ranges::count(arguments, Range::Index, &Value::range) == 2;
      const bool changes_sign = node.kind == Kind::Unary &&
                                (node.unary == UnaryOp::Abs || node.unary == UnaryOp::Negative);
      if (subtracts || changes_sign) return {rebuilt(false), Range::Difference};
    }
    const auto is_tensor = [&](const Expr& x) { return !analysis_.facts(x).inputs.empty(); };
    const bool compares = node.kind == Kind::Binary && is_comparison(node.binary) &&
                          std::ranges::all_of(node.arguments, is_tensor);
    return {rebuilt(!is_floating(facts.dtype) && !compares)};
  }

  /// The cheaper spellings of a binary op with a constant.
  std::optional<Value> with_number(const Expr& expr) {
    const ExprNode& node = expr.node();
    for (size_t i = 0; node.kind == Kind::Binary && i < 2; ++i) {
      const ExprNode& constant = node.arguments[i].node();
      const Expr& other = node.arguments[1 - i];
      if (constant.kind != Kind::Constant) continue;
      const Facts& facts = analysis_.facts(other);
      if (node.binary == BinaryOp::Divide && i == 1 && facts.reads_score) {
        return Value{lower(other).expr * function_.number(1 / constant.constant.to_double())};
      }
      if (is_comparison(node.binary) && constant.constant.dtype() == DType::Int64 &&
          lower(other).is_narrow()) {
        constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
        std::vector<Expr> arguments(2, lower(other).expr);
        arguments[i] =
            function_.number(std::clamp(constant.constant.to_int64(), -kLargest, kLargest));
        return Value{with_arguments(node, std::move(arguments))};
      }
    }
    return std::nullopt;
  }

  Precomputed& values_;
  const Analysis& analysis_;
  const Expr& root_;
  bool is_kernel_;
  bool by_diagonal_;
  ScoreFunction function_;
  std::unordered_map<const ExprNode*, Value> lowered_;
};

/// `Grid::evaluate` over the whole grid. A position that only hidden scores read gets a gradient of
/// 0, and passes on none, though its slope may be infinite or NaN.
Tensor evaluate_for_visible(Grid& grid, const ScoreFunction& function, DType dtype) {
  const char* op = grid.op();
  const Result result{function.value, dtype};
  std::vector<Operand> operands = grid.operands(function, grid.whole());
  const Tensor value = [&] {
    const auto guard = no_grad();
    return apply_map(op, Formula(result), operands)[0];
  }();
  std::vector<Tensor> tensors(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].is_tensor()) tensors[i] = std::exchange(operands[i], 0).tensor();
  }
  const auto backward = [op, result, numbers = operands](const autograd::Backward& given) {
    std::vector<Operand> all = numbers;
    const int count = static_cast<int>(all.size());
    Mask wanted = 0;
    for (int i = 0; i < count; ++i) {
      if (given.saved[i].defined()) all[i] = given.saved[i];
      if (given.wants[i]) wanted |= bit(i);
    }
    const Formula formula(result);
    const std::map<int, Expr> found = slopes(program_for(formula, all), wanted);
    all.emplace_back(given.grad());
    const Expr grad = Expr::operand(count);
    autograd::Gradients gradients(count);
    for (const auto& [i, slope] : found) {
      const Tensor& x = given.saved[i];
      const Formula terms(Result{where(grad == 0, grad, grad * slope), compute_type(x.dtype())});
      gradients[i] = sum_to(apply_map(op, terms, all)[0], x.shape()).astype(x.dtype());
    }
    return gradients;
  };
  return autograd::record(op, value, tensors, tensors, backward);
}

Tensor Precomputed::evaluate(const Expr& expr) {
  const Facts& facts = analysis.facts(expr);
  Grid& space = facts.form == Form::Difference ? diagonals_ : grid;
  // Half precision is not rounded between the steps of an expression.
  const DType dtype = is_floating(facts.dtype) ? compute_type(facts.dtype) : facts.dtype;
  return evaluate_for_visible(space, Lowering::of(*this, expr, false), dtype);
}

}  // namespace

Bound bind(const Analysis& analysis, Grid& grid, std::optional<int64_t> first_query,
           const Tensor& q_offset) {
  Precomputed values(analysis, grid, first_query, q_offset);
  Bound bound = {Lowering::of(values, analysis.trace().value, true), std::nullopt};
  const auto guard = no_grad();
  if (analysis.fault()) bound.fault = Lowering::of(values, *analysis.fault(), true);
  return bound;
}

}  // namespace tenfuse::attention
