#include "ops/fused/attention/analysis.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "expr/op_table.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::attention {
namespace {

using Kind = ExprNode::Kind;
using Factors = std::array<double, 2>;

std::vector<OperandType> operand_types(const Trace& trace, DType score_dtype) {
  std::vector<OperandType> types(Trace::kFirstLoad, {.dtype = DType::Int64});
  types[0].dtype = score_dtype;
  for (const Load& load : trace.loads) types.push_back({.dtype = load.tensor.dtype()});
  return types;
}

Form join(Form a, Form b) {
  return a == Form::Neither || a == b ? b : b == Form::Neither ? a : Form::Both;
}

bool is_slow(const ExprNode& node) {
  constexpr int kMostInstructions = 3;
  if (node.kind == Kind::Unary) return row_of(node.unary).cost.full > kMostInstructions;
  if (node.kind != Kind::Binary) return node.kind == Kind::Random;
  return !small_exponent(node) && row_of(node.binary).cost.full > kMostInstructions;
}

/// The signs of a sum's arguments; nothing for any other node.
std::optional<Factors> signs_of(const ExprNode& node) {
  if (node.kind == Kind::Unary && node.unary == UnaryOp::Negative) return Factors{-1, 0};
  if (node.kind == Kind::Cast) return Factors{1, 0};
  if (node.kind != Kind::Binary) return std::nullopt;
  if (node.binary == BinaryOp::Add) return Factors{1, 1};
  return node.binary == BinaryOp::Subtract ? std::optional(Factors{1, -1}) : std::nullopt;
}

std::optional<Expr> either(const std::optional<Expr>& a, const std::optional<Expr>& b) {
  if (!a || !b) return a ? a : b;
  return &a->node() == &b->node() ? *a : *a | *b;
}

}  // namespace

Analysis::Analysis(const char* op, Trace trace, const Shape& scores, DType score_dtype,
                   Device device, bool has_offset, int most_inputs)
    : op_(op),
      trace_(std::move(trace)),
      scores_(scores),
      has_offset_(has_offset),
      most_inputs_(most_inputs),
      types_(operand_types(trace_, score_dtype)),
      typing_(types_) {
  for (const Load& load : trace_.loads) {
    if (load.tensor.device() == device) continue;
    fail<DeviceMismatch>(op, "a function reads a tensor on ", load.tensor.device(),
                         ", and attention runs on ", device);
  }
  study(trace_.value);
  fault_ = fault_of(trace_.value);
  if (fault_) study(*fault_);
}

const Expr* Analysis::flat_index(const Load& load) const {
  const auto found = flat_indices_.find(&load);
  return found == flat_indices_.end() ? nullptr : &found->second;
}

const Facts& Analysis::study(const Expr& expr) {
  const ExprNode& node = expr.node();
  if (const auto found = facts_.find(&node); found != facts_.end()) return found->second;
  Facts facts;
  if (const Load* load = trace_.load_of(node)) {
    facts = study_load(*load);
  } else if (const int axis = Trace::axis_of(node); axis >= 0) {
    facts = {.form = axis == kQueries ? Form::Query
                     : axis == kKeys  ? Form::Key
                                      : Form::Neither,
             .by_batch = axis == kBatch || (axis == kQueries && has_offset_),
             .by_head = axis == kHeads,
             .factors = Factors{axis == kQueries ? 1.0 : 0.0, axis == kKeys ? 1.0 : 0.0},
             .inputs = {&node}};
  } else if (node.kind == Kind::Operand) {
    facts = {.form = Form::Both, .reads_score = true};
  } else {
    facts = study_operation(expr);
  }
  facts.dtype = typing_(expr).dtype;
  if (facts.form == Form::Neither) facts.factors = Factors{0, 0};
  if (facts.is_precomputed()) note_dense(facts);
  return facts_.emplace(&node, std::move(facts)).first->second;
}

Facts Analysis::study_load(const Load& load) {
  Facts facts{.inputs = {&load.element.node()}};
  for (const Expr& index : load.indices) {
    const Facts& own = study(index);
    if (!is_integer(own.dtype))
      fail<DTypeMismatch>(op_, "a captured tensor's index is ", own.dtype,
                          "; it must be an integer");
    if (own.reads_score)
      fail<InvalidArgument>(op_, "a captured tensor's index must not depend on the score");
    facts.form = join(facts.form, own.form);
    facts.by_batch |= own.by_batch;
    facts.by_head |= own.by_head;
  }
  if (is_view(load)) return facts;
  Expr flat = 0;
  for (int64_t axis = 0; axis < load.tensor.ndim(); ++axis) {
    const Expr index = load.indices[axis].astype(DType::Int64);
    const Expr size = load.tensor.shape()[axis];
    const Expr clamped = maximum(minimum(where(index < 0, index + size, index), size - 1), 0);
    flat = axis == 0 ? clamped : flat * size + clamped;
  }
  study(flat_indices_.emplace(&load, flat).first->second);
  facts.is_costly = true;
  return facts;
}

Facts Analysis::study_operation(const Expr& expr) {
  const ExprNode& node = expr.node();
  Facts facts;
  std::optional<Factors> signs =
      typing_(expr).dtype == DType::Int64 ? signs_of(node) : std::nullopt;
  Factors factors = {0, 0};
  for (size_t i = 0; i < node.arguments.size(); ++i) {
    const Facts& own = study(node.arguments[i]);
    facts.form = join(facts.form, own.form);
    facts.by_batch |= own.by_batch;
    facts.by_head |= own.by_head;
    facts.reads_score |= own.reads_score;
    if (!own.factors) signs.reset();
    for (size_t k = 0; signs && k < 2; ++k) factors[k] += (*signs)[i] * (*own.factors)[k];
  }
  if (signs) facts.factors = factors;
  if (signs && factors[0] != 0 && factors[0] == -factors[1]) facts.form = Form::Difference;

  gather_inputs(node, facts);
  // What surrounds a costly value joins it, for as long as that takes no more memory.
  const auto joins = [&](const Expr& argument) {
    const Facts& own = facts_.at(&argument.node());
    return own.is_costly && own.form == facts.form;
  };
  facts.is_costly = std::ranges::any_of(node.arguments, joins) ||
                    (facts.form != Form::Both && !facts.inputs.empty() && is_slow(node));
  return facts;
}

void Analysis::gather_inputs(const ExprNode& node, Facts& facts) {
  while (true) {
    Facts* largest = nullptr;
    facts.inputs.clear();
    for (const Expr& argument : node.arguments) {
      Facts& own = facts_.at(&argument.node());
      if (own.is_cut || (own.is_precomputed() && (own.form != facts.form || facts.reads_score))) {
        facts.inputs.insert(&argument.node());
        continue;
      }
      facts.inputs.insert(own.inputs.begin(), own.inputs.end());
      const size_t most = largest != nullptr ? largest->inputs.size() : 1;
      if (!own.reads_score && own.inputs.size() > most) largest = &own;
    }
    if (std::ssize(facts.inputs) <= most_inputs_ || largest == nullptr) return;
    largest->is_cut = largest->is_costly = true;
    note_dense(*largest);
  }
}

void Analysis::note_dense(const Facts& facts) {
  if (facts.form != Form::Both) return;
  if (!dense_shape_) dense_shape_ = {1, 1, scores_[kQueries], scores_[kKeys]};
  if (facts.by_batch) (*dense_shape_)[kBatch] = scores_[kBatch];
  if (facts.by_head) (*dense_shape_)[kHeads] = scores_[kHeads];
}

bool Analysis::is_in_range(const Expr& index, int64_t size) const {
  const ExprNode& node = index.node();
  if (node.kind == Kind::Constant)
    return node.constant.to_int64() >= -size && node.constant.to_int64() < size;
  const int axis = Trace::axis_of(node);
  return axis >= 0 && scores_[axis] <= size && !(axis == kQueries && has_offset_);
}

bool Analysis::is_view(const Load& load) const {
  std::array<bool, 4> taken{};
  for (int64_t i = 0; i < load.tensor.ndim(); ++i) {
    if (!is_in_range(load.indices[i], load.tensor.shape()[i])) return false;
    const int axis = Trace::axis_of(load.indices[i].node());
    if (axis >= 0 && std::exchange(taken[axis], true)) return false;
  }
  return true;
}

const Expr& Analysis::out_of_range(const Expr& index, int64_t size) {
  const Expr wide = index.astype(DType::Int64);
  return range_tests_.try_emplace({&index.node(), size}, (wide < -size) | (wide >= size))
      .first->second;
}

const std::optional<Expr>& Analysis::fault_of(const Expr& expr) {
  if (const auto found = faults_.find(&expr.node()); found != faults_.end()) return found->second;
  std::optional<Expr> fault = find_fault(expr);
  return faults_.emplace(&expr.node(), std::move(fault)).first->second;
}

std::optional<Expr> Analysis::find_fault(const Expr& expr) {
  const ExprNode& node = expr.node();
  std::optional<Expr> fault;
  if (const Load* load = trace_.load_of(node)) {
    for (int64_t axis = 0; axis < load->tensor.ndim(); ++axis) {
      const Expr& index = load->indices[axis];
      const int64_t size = load->tensor.shape()[axis];
      if (!is_in_range(index, size))
        fault = either(either(fault, fault_of(index)), out_of_range(index, size));
    }
    return fault;
  }
  const std::vector<Expr>& arguments = node.arguments;
  // A value that a guard leaves out may be read from anywhere.
  if (node.kind == Kind::Select && !facts(arguments[0]).reads_score) {
    const std::optional<Expr>&a = fault_of(arguments[1]), &b = fault_of(arguments[2]);
    if (a || b) fault = where(arguments[0], a.value_or(false), b.value_or(false));
    return either(fault, fault_of(arguments[0]));
  }
  const bool is_and = node.binary == BinaryOp::BitwiseAnd;
  if (node.kind == Kind::Binary && (is_and || node.binary == BinaryOp::BitwiseOr) &&
      facts(expr).dtype == DType::Bool && !facts(expr).reads_score) {
    for (size_t i = 0; i < 2; ++i) {
      const Expr& other = arguments[1 - i];
      if (const std::optional<Expr>& own = fault_of(arguments[i]))
        fault = either(fault, *own & *either(is_and ? other : ~other, fault_of(other)));
    }
    return fault;
  }
  for (const Expr& argument : arguments) fault = either(fault, fault_of(argument));
  return fault;
}

}  // namespace tenfuse::attention
