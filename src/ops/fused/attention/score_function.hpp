#pragma once

// A function of one score, in the form that kernels take: an expression whose operands are numbers,
// coordinates, and strided views over the scores [batch, heads, queries, keys].

#include <vector>

#include "expr/compile.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse::attention {

/// The axes of the scores.
inline constexpr int kBatch = 0, kHeads = 1, kQueries = 2, kKeys = 3;

struct Argument {
  enum class Kind : uint8_t {
    Score,
    /// The int64 index along `axis`.
    Coordinate,
    Number,
    /// `tensor` has four axes, and broadcasts to the scores.
    Strided,
    /// `tensor` is [batch or 1, heads or 1, 1, queries + keys - 1], and query i and key j read its
    /// entry `j - i + queries - 1`.
    Diagonals,
  };

  Kind kind = Kind::Score;
  int axis = 0;
  Scalar number{};
  Tensor tensor{};
};

struct ScoreFunction {
  /// Operand i of `value` is argument i. The first is the score, which a mask does not read.
  Expr value = Expr::operand(0);
  std::vector<Argument> arguments{Argument{}};

  // Each gives the operand of an argument, which it adds if need be.
  Expr coordinate(int axis);
  Expr number(Scalar number);
  Expr tensor(const Tensor& tensor, Argument::Kind kind = Argument::Kind::Strided);

  /// `scores`, with 1 for each axis along which the function is constant.
  Shape natural_shape(const Shape& scores) const;
};

/// The queries [first, last), against the first `keys` keys.
struct Chunk {
  int64_t first;
  int64_t last;
  int64_t keys;

  int64_t queries() const { return last - first; }
};

/// Divides the queries of `shape` into chunks of about `elements` scores. All but the last have a
/// multiple of `multiple` queries, so memory grows at worst with the number of keys.
std::vector<Chunk> chunks_of(const Shape& shape, int64_t elements, int64_t multiple);

/// The entries of an argument's tensor, or of its gradient, that `chunk` reads.
Tensor part_for(const Chunk& chunk, const Tensor& tensor, Argument::Kind kind, int64_t queries);

/// [b, h, 1, rows + columns - 1] as [b, h, rows, columns], with no copy. Differentiable.
Tensor toeplitz(const Tensor& diagonals, int64_t rows);
/// The transpose of `toeplitz`.
Tensor sum_diagonals(const Tensor& x);

/// Evaluates functions over chunks of the scores, with ordinary kernels.
class Grid {
 public:
  Grid(const char* op, const Shape& scores, Device device)
      : op_(op), shape_(scores), device_(device) {}

  const char* op() const { return op_; }
  const Shape& shape() const { return shape_; }
  Device device() const { return device_; }
  Chunk whole() const { return {0, shape_[kQueries], shape_[kKeys]}; }

  /// One for each argument, with four axes if it is a tensor. The score's is a placeholder.
  std::vector<Operand> operands(const ScoreFunction& function, const Chunk& chunk);
  /// A function that does not read the score, at its natural shape. Differentiable.
  Tensor evaluate(const ScoreFunction& function, const Chunk& chunk, DType dtype);

 private:
  Tensor coordinate(int axis, const Chunk& chunk);

  const char* op_;
  Shape shape_;
  Device device_;
  /// 0, 1, 2, ... in memory, since a view of `positions` cannot begin beyond 0.
  Tensor counting_;
};

}  // namespace tenfuse::attention
