#include "ops/array/contraction.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <utility>

#include "core/layout.hpp"
#include "ops/core/apply_gemm.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/manipulation.hpp"
#include "tenfuse/ops/matmul.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse {
namespace {

/// Of up to this many terms, every order is tried.
constexpr size_t kMostSearched = 5;
/// A batch of GEMMs with fewer rows than this is slower than a copy and one GEMM.
constexpr int64_t kShortestRun = 32;

using LabelSet = uint64_t;
using Sizes = std::array<int64_t, kLabelCount>;
static_assert(kLabelCount <= 64);

bool has(LabelSet set, int64_t label) { return (set >> label & 1) != 0; }

LabelSet set_of(const Shape& labels) {
  LabelSet set = 0;
  for (const int64_t label : labels) set |= LabelSet{1} << label;
  return set;
}

Shape followed_by(Shape labels, const Shape& more) {
  for (const int64_t label : more) labels.push_back(label);
  return labels;
}

Shape only(LabelSet set, const Shape& labels) {
  Shape kept;
  for (const int64_t label : labels) {
    if (has(set, label)) kept.push_back(label);
  }
  return kept;
}

Shape shape_of(const Shape& labels, const Sizes& sizes) {
  Shape shape = labels;
  for (int64_t& each : shape) each = sizes[each];
  return shape;
}

/// A tensor with a label of its own on each axis. No axis has size 1, so broadcasting is just the
/// lack of a label.
struct Term {
  Tensor x;
  Shape labels;

  LabelSet set() const { return set_of(labels); }
  int64_t axis(int64_t label) const { return std::ranges::find(labels, label) - labels.begin(); }

  /// Those of its labels that are in `wanted`, the largest stride first.
  Shape in_memory_order(LabelSet wanted) const {
    Shape order = axes_by_stride(x.strides());
    for (int64_t& each : order) each = labels[each];
    return only(wanted, order);
  }

  /// With an axis for each group of labels. Those that the term lacks count as 1.
  Tensor grouped(const std::vector<Shape>& groups) const {
    Shape order;
    Shape shape;
    for (const Shape& group : groups) {
      shape.push_back(1);
      for (const int64_t label : only(set(), group)) {
        order.push_back(axis(label));
        shape[-1] *= x.shape()[order[-1]];
      }
    }
    return reshape(permute_dims(x, order), shape);
  }
};

std::vector<Shape> one_by_one(const Shape& labels, std::initializer_list<Shape> then = {}) {
  std::vector<Shape> groups;
  for (const int64_t label : labels) groups.push_back({label});
  groups.insert(groups.end(), then);
  return groups;
}

/// Takes the diagonals of repeated labels, drops the axes of size 1, and notes the other sizes.
Term as_term(const char* op, Term term, Sizes& sizes) {
  const Shape given = term.x.shape();
  for (int64_t axis = term.labels.size() - 1; axis > 0; --axis) {
    const int64_t label = term.labels[axis];
    const int64_t first = term.axis(label);
    if (first == axis) continue;
    if (term.x.shape()[first] != term.x.shape()[axis]) {
      fail<ShapeMismatch>(op, describe_label(label), " is repeated in an operand of shape ", given,
                          "; its axes must have one size");
    }
    term.x = moveaxis(diagonal(term.x, 0, first, axis), -1, first);
    term.labels.erase(axis);
  }
  for (int64_t axis = term.labels.size() - 1; axis >= 0; --axis) {
    const int64_t label = term.labels[axis];
    const int64_t size = term.x.shape()[axis];
    if (size == 1) {
      term.labels.erase(axis);
    } else if (const int64_t earlier = std::exchange(sizes[label], size);
               earlier != 1 && earlier != size) {
      fail<ShapeMismatch>(op, describe_label(label), " has size ", earlier, ", and size ", size,
                          " in an operand of shape ", given, "; they must be equal, or one be 1");
    }
  }
  if (term.labels.size() < term.x.ndim()) term.x = squeeze(term.x, Axes::all());
  return term;
}

/// The labels that the result, or a term other than these two, still needs.
LabelSet needed_beside(std::span<const LabelSet> sets, size_t first, size_t second,
                       LabelSet result) {
  for (size_t i = 0; i < sets.size(); ++i) {
    if (i != first && i != second) result |= sets[i];
  }
  return result;
}

/// Two terms to multiply, and the multiplications from there to the end, as far as they are known.
struct Pair {
  size_t first = 0;
  size_t second = 1;
  double cost = std::numeric_limits<double>::infinity();
};

Pair cheapest_pair(const std::vector<LabelSet>& sets, LabelSet result, const Sizes& sizes) {
  Pair best;
  for (size_t second = 1; second < sets.size(); ++second) {
    for (size_t first = 0; first < second; ++first) {
      const LabelSet both = sets[first] | sets[second];
      double cost = 1;
      for (LabelSet rest = both; rest != 0; rest &= rest - 1)
        cost *= static_cast<double>(sizes[std::countr_zero(rest)]);
      if (sets.size() > kMostSearched) {
        // An outer product looks cheap, but makes later steps dear.
        if ((sets[first] & sets[second]) == 0) continue;
      } else if (sets.size() > 2) {
        std::vector<LabelSet> left = sets;
        left[first] = both & needed_beside(sets, first, second, result);
        left.erase(left.begin() + static_cast<ptrdiff_t>(second));
        cost += cheapest_pair(left, result, sizes).cost;
      }
      if (cost < best.cost) best = {first, second, cost};
    }
  }
  return best;
}

/// The labels that become a matrix's rows, or its columns. If one stride does not walk all that are
/// `free`, the outer ones join the `batch` instead, so that the term is not copied.
Shape matrix_side(const Term& term, LabelSet free, Shape& batch) {
  const Shape labels = term.in_memory_order(free);
  Shape shape;
  Strides strides;
  for (const int64_t label : labels) {
    shape.push_back(term.x.shape()[term.axis(label)]);
    strides.push_back(term.x.strides()[term.axis(label)]);
  }
  int64_t first = 0;
  while (!merged_stride(shape, strides, first, shape.size())) ++first;
  if (shape.range(first, shape.size()).numel() < kShortestRun) return labels;
  batch = followed_by(batch, labels.range(0, first));
  return labels.range(first, labels.size());
}

/// A batch of dot products leaves a GEMM's tile empty, and a map that sums is several times faster.
Tensor multiply_matrices(const char* op, const Tensor& a, const Tensor& b) {
  // One dot product alone is a GEMM, which sums in another order.
  const bool are_dots =
      !get_batch_invariant() && a.ndim() > 2 && a.shape()[-2] == 1 && b.shape()[-1] == 1;
  if (!are_dots || !is_floating(a.dtype()) || !a.is_contiguous() || !b.is_contiguous())
    return matmul(a, b);
  const auto dots = [](DType dtype) {
    return Result{Expr::operand(0) * Expr::operand(1), dtype, ReduceAxis::Columns};
  };
  return apply_map(op, cached_formula(dots, matmul_dtype(a.dtype())), {a, matrix_transpose(b)})[0];
}

/// Sums over the labels that are not `needed`, all of which are in both terms.
Term multiply_terms(const char* op, Term a, Term b, LabelSet needed, const Shape& result,
                    DType dtype, const Sizes& sizes) {
  const LabelSet summed = a.set() & ~needed;
  if (summed == 0 || a.x.dtype() != b.x.dtype()) {
    a.x = a.x.astype(dtype);
    b.x = b.x.astype(dtype);
  }
  if (summed == 0) {
    const LabelSet both = a.set() | b.set();
    Shape labels = only(both, result);
    for (const Term* term : {&a, &b})
      labels = followed_by(labels, only(~set_of(labels), term->labels));
    return {a.grouped(one_by_one(labels)) * b.grouped(one_by_one(labels)), labels};
  }
  // A GEMM writes its output in rows, so the result's last axis is best among the columns.
  if (!result.empty() && has(a.set() & ~b.set(), result[-1])) std::swap(a, b);
  const Shape inner = (a.x.size() >= b.x.size() ? a : b).in_memory_order(summed);
  Shape batch = a.in_memory_order(b.set() & needed);
  const Shape rows = matrix_side(a, ~b.set(), batch);
  const Shape columns = matrix_side(b, ~a.set(), batch);
  const Tensor product = multiply_matrices(op, a.grouped(one_by_one(batch, {rows, inner})),
                                           b.grouped(one_by_one(batch, {inner, columns})));
  const Shape labels = followed_by(followed_by(batch, rows), columns);
  return {reshape(product, shape_of(labels, sizes)), labels};
}

void sum_unneeded(Term& term, LabelSet needed, std::optional<DType> dtype) {
  Shape axes = only(~needed, term.labels);
  if (axes.empty()) return;
  for (int64_t& each : axes) each = term.axis(each);
  term = {dtype ? sum(term.x.astype(*dtype), axes).astype(*dtype) : sum(term.x, axes),
          only(needed, term.labels)};
}

}  // namespace

Tensor contract(const char* op, const EinsumEquation& equation, std::span<const Tensor> operands) {
  DType common = operands[0].dtype();
  for (const Tensor& x : operands) {
    common_device(op, {operands[0], x});
    common = promote_types(common, x.dtype());
  }
  const bool multiplies = operands.size() > 1;
  if (multiplies && common == DType::Bool)
    fail<DTypeMismatch>(op, "the operands are bool; convert them to uint8 or a floating dtype");
  const DType dtype = matmul_dtype(common);

  Sizes sizes;
  sizes.fill(1);
  std::vector<Term> terms;
  std::vector<LabelSet> sets;
  for (size_t i = 0; i < operands.size(); ++i) {
    terms.push_back(as_term(op, {operands[i].astype(common), equation.operands[i]}, sizes));
    sets.push_back(terms.back().set());
  }
  const LabelSet result = set_of(equation.result);
  for (size_t i = 0; i < terms.size(); ++i) {
    sum_unneeded(terms[i], needed_beside(sets, i, i, result),
                 multiplies ? std::optional(dtype) : std::nullopt);
    sets[i] = terms[i].set();
  }
  while (terms.size() > 1) {
    const auto [first, second, cost] = cheapest_pair(sets, result, sizes);
    terms[first] =
        multiply_terms(op, terms[first], terms[second], needed_beside(sets, first, second, result),
                       only(sets[first] | sets[second], equation.result), dtype, sizes);
    sets[first] = terms[first].set();
    terms.erase(terms.begin() + static_cast<ptrdiff_t>(second));
    sets.erase(sets.begin() + static_cast<ptrdiff_t>(second));
  }
  return terms[0].grouped(one_by_one(equation.result));
}

}  // namespace tenfuse
