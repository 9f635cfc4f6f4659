#pragma once

// Decides what a kernel computes of a traced function, and what is computed before it. A kernel has
// no indexed load, so each load becomes a view, or is gathered at the smallest shape that holds it.

#include <array>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>

#include "expr/typing.hpp"
#include "ops/fused/attention/score_function.hpp"
#include "ops/fused/attention/trace.hpp"

namespace tenfuse::attention {

/// What a value depends on, of the query's and the key's index.
enum class Form : uint8_t { Neither, Query, Key, Difference, Both };

/// What is known of one node.
struct Facts {
  DType dtype = DType::Float32;
  Form form = Form::Neither;
  bool by_batch = false;
  bool by_head = false;
  bool reads_score = false;
  /// The factors of the query's and the key's index, if it is affine in them.
  std::optional<std::array<double, 2>> factors{};
  /// It needs a gather, or is too slow to repeat for each score.
  bool is_costly = false;
  /// It is computed by itself, since what reads it would have too many inputs.
  bool is_cut = false;
  /// The inputs of a kernel that computes it.
  std::set<const ExprNode*> inputs{};

  bool is_precomputed() const { return is_costly && !reads_score; }
};

class Analysis {
 public:
  /// The kernel has room for `most_inputs`. With `has_offset`, `q_index` differs by sequence.
  Analysis(const char* op, Trace trace, const Shape& scores, DType score_dtype, Device device,
           bool has_offset, int most_inputs);

  const Trace& trace() const { return trace_; }
  /// True where the value depends on an index that is out of range; nothing if it never does.
  const std::optional<Expr>& fault() const { return fault_; }
  const Facts& facts(const Expr& expr) const { return facts_.at(&expr.node()); }
  /// A load's clamped index in row-major order; null if it is a view.
  const Expr* flat_index(const Load& load) const;
  /// The shape of what must be gathered for every query and key, if anything must.
  const std::optional<Shape>& dense_shape() const { return dense_shape_; }

 private:
  const Facts& study(const Expr& expr);
  Facts study_load(const Load& load);
  Facts study_operation(const Expr& expr);
  void gather_inputs(const ExprNode& node, Facts& facts);
  void note_dense(const Facts& facts);
  bool is_in_range(const Expr& index, int64_t size) const;
  bool is_view(const Load& load) const;
  const Expr& out_of_range(const Expr& index, int64_t size);
  const std::optional<Expr>& fault_of(const Expr& expr);
  std::optional<Expr> find_fault(const Expr& expr);

  const char* op_;
  Trace trace_;
  Shape scores_;
  bool has_offset_;
  int most_inputs_;
  std::vector<OperandType> types_;
  Typing typing_;
  std::unordered_map<const ExprNode*, Facts> facts_;
  std::unordered_map<const Load*, Expr> flat_indices_;
  std::unordered_map<const ExprNode*, std::optional<Expr>> faults_;
  std::map<std::pair<const ExprNode*, int64_t>, Expr> range_tests_;
  std::optional<Expr> fault_;
  std::optional<Shape> dense_shape_;
};

/// A traced function for the queries of one chunk, which count from 0 in the result.
struct Bound {
  ScoreFunction function;
  /// As `Analysis::fault`.
  std::optional<ScoreFunction> fault;
};

/// Runs what `analysis` leaves out of the kernel, differentiably. `grid` is the chunk's own, and
/// `first_query` is absent for a call that is never divided. `q_offset` is as in Masking.
Bound bind(const Analysis& analysis, Grid& grid, std::optional<int64_t> first_query,
           const Tensor& q_offset);

}  // namespace tenfuse::attention
