#pragma once

#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "core/append_only_list.hpp"
#include "expr/typing.hpp"
#include "tenfuse/program.hpp"

namespace tenfuse {

/// One output of a kernel.
struct Result {
  Expr value;
  /// Defaults to what promotion gives.
  std::optional<DType> dtype{};
  ReduceAxis axis = ReduceAxis::None;
  ReduceOp op = ReduceOp::Sum;
};
using Results = std::vector<Result>;

/// Types, simplifies and orders `results` for these operands.
Program compile(std::span<const Result> results, std::span<const OperandType> operands);

/// Expressions that are compiled once for each combination of operand types.
class Formula {
 public:
  explicit Formula(Results results) : results_(std::move(results)) {}
  explicit Formula(Result result) : Formula(Results{std::move(result)}) {}
  explicit Formula(Expr value) : Formula(Result{std::move(value)}) {}

  /// It lives as long as the Formula.
  const Program& for_operands(std::span<const OperandType> operands) const;
  const Results& results() const { return results_; }

 private:
  struct Compiled {
    std::vector<OperandType> operands;
    Program program;
  };

  Results results_;
  mutable AppendOnlyList<Compiled> compiled_;
};

/// The Formula of what `make(key...)` returns, built once for each distinct key. Each lambda has a
/// cache of its own.
template <class Make, class... Key>
const Formula& cached_formula(Make make, const Key&... key) {
  static_assert(std::is_empty_v<Make>, "what a formula depends on must be part of its key");
  using Entry = std::pair<std::tuple<Key...>, std::unique_ptr<const Formula>>;
  static auto* const cache = new AppendOnlyList<Entry>;
  const Entry* found =
      cache->find([&](const Entry& entry) { return entry.first == std::tie(key...); });
  if (found == nullptr) {
    found =
        &cache->add({std::tuple<Key...>(key...), std::make_unique<const Formula>(make(key...))});
  }
  return *found->second;
}

/// The first `Count` operands, for a structured binding.
template <size_t Count>
std::array<Expr, Count> operands() {
  return []<size_t... Index>(std::index_sequence<Index...>) {
    return std::array<Expr, Count>{Expr::operand(Index)...};
  }
  (std::make_index_sequence<Count>());
}

}  // namespace tenfuse
