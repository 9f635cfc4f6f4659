#pragma once

#include <cstddef>
#include <functional>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "tenfuse/expr.hpp"
#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// The most operands beside the accumulator, and the most results, of a fused function.
inline constexpr int kMaxFusedOperands = 8;
inline constexpr int kMaxFusedResults = 4;

/// As a result of a fused function: `x` reduced along `axis`, which is -1 or -2, by any op but
/// Prod. Half precision reduces to float32, and ties in an extreme share the gradient. Using it in
/// another expression throws InvalidArgument.
TENFUSE_API Expr reduce(ReduceOp op, const Expr& x, int64_t axis, bool keepdims = false);
inline Expr sum(const Expr& x, int64_t axis, bool keepdims = false) {
  return reduce(ReduceOp::Sum, x, axis, keepdims);
}
inline Expr max(const Expr& x, int64_t axis, bool keepdims = false) {
  return reduce(ReduceOp::Max, x, axis, keepdims);
}
inline Expr min(const Expr& x, int64_t axis, bool keepdims = false) {
  return reduce(ReduceOp::Min, x, axis, keepdims);
}
inline Expr logsumexp(const Expr& x, int64_t axis, bool keepdims = false) {
  return reduce(ReduceOp::LogSumExp, x, axis, keepdims);
}

namespace detail {

struct EpilogueState;

template <size_t>
using ExprAt = Expr;

template <class Fn, size_t... Index>
constexpr bool takes_exprs(std::index_sequence<Index...> /*indices*/) {
  return std::is_invocable_v<Fn, ExprAt<Index>...>;
}

template <class Fn, size_t Count = 1>
constexpr size_t arity_of() {
  static_assert(Count <= kMaxFusedOperands + 1,
                "a fused function takes one Expr per operand, and at most 8 operands");
  if constexpr (Count > kMaxFusedOperands + 1 ||
                takes_exprs<Fn>(std::make_index_sequence<Count>())) {
    return Count;
  } else {
    return arity_of<Fn, Count + 1>();
  }
}

template <class Fn, size_t... Index>
auto call_on_operands(Fn& fn, std::index_sequence<Index...> /*indices*/) {
  static_assert(!std::is_void_v<decltype(fn(Expr::operand(Index)...))>,
                "a fused function must return an Expr, or a tuple of them");
  return fn(Expr::operand(Index)...);
}

template <class Fn>
using ResultOf =
    decltype(call_on_operands(std::declval<Fn&>(), std::make_index_sequence<arity_of<Fn>()>()));

inline std::vector<Expr> as_list(const Expr& result) { return {result}; }
inline std::vector<Expr> as_list(std::vector<Expr> results) { return results; }
template <class Tuple, size_t = std::tuple_size<Tuple>::value>
std::vector<Expr> as_list(const Tuple& results) {
  return std::apply([](const auto&... each) { return std::vector<Expr>{each...}; }, results);
}

/// A Tensor for an Expr, a std::array for a tuple, pair or array, and a vector for a vector.
template <class Result>
auto shaped_like(std::vector<Tensor> tensors) {
  if constexpr (std::is_convertible_v<Result, Expr>) {
    return std::move(tensors[0]);
  } else if constexpr (std::is_same_v<Result, std::vector<Expr>>) {
    return tensors;
  } else {
    std::array<Tensor, std::tuple_size_v<Result>> array;
    for (size_t i = 0; i < array.size(); ++i) array[i] = std::move(tensors[i]);
    return array;
  }
}

}  // namespace detail

/// An elementwise function, traced once. Numbers that it captures are fixed then: pass one that
/// changes as an operand. No number ever causes a recompile, but for a small integer exponent.
class TENFUSE_API Epilogue {
 public:
  /// `fn` takes one Expr per operand, the accumulator first if it follows a GEMM, and returns
  /// an Expr or a tuple of them.
  template <class Fn>
  requires(!std::is_same_v<Fn, Epilogue>) explicit Epilogue(Fn fn)
      : Epilogue(detail::arity_of<Fn>(),
                 detail::as_list(detail::call_on_operands(
                     fn, std::make_index_sequence<detail::arity_of<Fn>()>()))) {}
  /// `results` are built from `Expr::operand(0)` to `Expr::operand(arity - 1)`. Throws
  /// InvalidArgument past a limit.
  Epilogue(int arity, const std::vector<Expr>& results);

  int arity() const;
  int result_count() const;

  /// The results for the accumulator `a @ b` and `operands`, in one kernel.
  std::vector<Tensor> matmul(const Tensor& a, const Tensor& b,
                             std::span<const Operand> operands) const;
  /// The results for `operands`, in one kernel.
  std::vector<Tensor> map(std::span<const Operand> operands) const;

  /// The code that the device's backend generates for float32 operands.
  std::string source(Device device = {}) const;

  /// For the library's own layers.
  const detail::EpilogueState& state() const { return *state_; }

 private:
  std::shared_ptr<const detail::EpilogueState> state_;
};

/// The forward formulas, and the derived ones.
TENFUSE_API std::string to_string(const Epilogue& epilogue);
TENFUSE_API std::ostream& operator<<(std::ostream& stream, const Epilogue& epilogue);

/// `fn(a @ b, operands...)` in one kernel, with a derived backward. Operands are numbers, or
/// tensors of any dtype that broadcast to its result. `fn` is traced on each call. Several results
/// come back as a std::array.
template <class Fn, std::convertible_to<Operand>... Operands>
auto fused_matmul(const Tensor& a, const Tensor& b, Fn fn, const Operands&... operands) {
  const std::array<Operand, sizeof...(Operands)> list = {operands...};
  return detail::shaped_like<detail::ResultOf<Fn>>(Epilogue(std::move(fn)).matmul(a, b, list));
}

/// `fn(operands...)` in one kernel, with a derived backward. The operands broadcast together.
template <class Fn, std::convertible_to<Operand>... Operands>
auto fused_map(Fn fn, const Operands&... operands) {
  const std::array<Operand, sizeof...(Operands)> list = {operands...};
  return detail::shaped_like<detail::ResultOf<Fn>>(Epilogue(std::move(fn)).map(list));
}

namespace detail {
/// Throws InvalidArgument unless there is exactly one.
TENFUSE_API Tensor only_result(const char* op, std::vector<Tensor> results);
}  // namespace detail

/// These take an Epilogue of one result. For several, call its `matmul` or `map`.
template <std::convertible_to<Operand>... Operands>
Tensor fused_matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue,
                    const Operands&... operands) {
  const std::array<Operand, sizeof...(Operands)> list = {operands...};
  return detail::only_result("fused_matmul", epilogue.matmul(a, b, list));
}
template <std::convertible_to<Operand>... Operands>
Tensor fused_map(const Epilogue& epilogue, const Operands&... operands) {
  const std::array<Operand, sizeof...(Operands)> list = {operands...};
  return detail::only_result("fused_map", epilogue.map(list));
}

}  // namespace tenfuse
