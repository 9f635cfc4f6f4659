#pragma once

#include "ops/fused/loss/problem.hpp"

namespace tenfuse::loss {

/// The rows of a chunk: few enough for the bound on memory, and about as many in each.
int64_t rows_per_chunk(const Problem& problem, bool sums_weight_gradient);

/// What the chunks write or add to. Those that are undefined are left out.
struct Totals {
  /// [rows, 1]: each row's loss, and the log-sum-exp of its other classes.
  Tensor terms{};
  Tensor others{};
  /// That of `x` has its dtype. The others are wide, and the first chunk sets them.
  Gradients gradients{};
};

/// Consecutive rows, sorted so that the ignored ones come last. The GEMMs learn from the device how
/// many are left, so nothing waits for the host. Nothing is recorded.
class Chunk {
 public:
  /// At most `most_rows`. All chunks' matrices take that room, so each reuses the last one's
  /// memory.
  Chunk(const Problem& problem, int64_t first, int64_t most_rows);

  /// The terms, by one GEMM that stores no matrix.
  void evaluate(const Totals& totals) const;
  /// The terms and the gradients, by three GEMMs, if every term's gradient is `grad`. It needs no
  /// smoothing, and a dtype with float32's range.
  void evaluate_and_differentiate(const Operand& grad, const Totals& totals) const;
  /// The gradients, by three GEMMs, from the `others` and each term's `grad`, both [rows, 1].
  void differentiate(const Tensor& others, const Tensor& grad, const Totals& totals) const;

 private:
  /// The chunk's part of a tensor with a row for each of the problem's.
  Tensor part_of(const Tensor& whole) const;
  Tensor sorted(const Tensor& whole) const;
  /// A place for sorted rows, and one of zeros after them.
  Tensor room_to_unsort(int64_t columns, DType dtype) const;
  void unsort(const Tensor& room, const Tensor& whole) const;

  Tensor empty_matrix() const;
  /// The reduced outputs of an epilogue of the logits, whose first output may go to `matrix`.
  /// `per_row` follows the operands that are per class.
  std::vector<Tensor> run_on_logits(const Formula& formula, bool takes_class_weight,
                                    Operands per_row, const Tensor& matrix,
                                    const Tensor& live) const;
  RowOperands row_operands(const Operand& shift, const Operand& total) const;
  RowKey row_key() const;
  RowFactors factors_for(RowOperands row, const Operand& grad) const;
  void write_terms(const RowOperands& row, const Totals& totals) const;

  /// The gradient of the products is `matrix` times `factor`, a column or one number, but for the
  /// targets', which is `of_target`.
  void add_gradients(const Tensor& matrix, const Operand& factor, const Tensor& of_target,
                     const Gradients& gradients) const;
  void add_weight_gradient(const Tensor& matrix, const Operand& factor, const Tensor& of_target,
                           const Tensor& total) const;
  void add_bias_gradient(const Tensor& matrix, const Operand& factor, const Tensor& of_target,
                         const Tensor& total) const;

  const Problem& problem_;
  const LogitFormulas& formulas_;
  int64_t first_;
  int64_t most_rows_;
  int64_t rows_;

  // These are columns.
  /// Which row each sorted one is, and the reverse, which is `rows_` for an ignored row.
  Tensor order_;
  Tensor position_;
  // The rest is sorted.
  Tensor is_live_;
  /// As int32. A row that is not live has some valid class.
  Tensor classes_;
  /// The target's logit and its slope.
  Tensor picked_;
  Tensor slope_;

  /// A GemmDesc's live size for the rows.
  Tensor live_rows_;
  /// [rows, width]: `x`, with zeros unless live, and the target's row of the weight.
  Tensor x_;
  Tensor target_weights_;
  /// Each class's index.
  Tensor columns_;
};

}  // namespace tenfuse::loss
