#pragma once

#include <concepts>
#include <optional>
#include <type_traits>
#include <vector>

#include "tenfuse/expr.hpp"

namespace tenfuse {

namespace detail {

/// An activation without its numbers, which is all that a kernel depends on.
struct ActivationForm {
  Activation named = Activation::None;
  /// Of a function: operand 0 is the element, and its numbers follow. Never freed.
  const Expr* body = nullptr;

  bool operator==(const ActivationForm&) const = default;
};

}  // namespace detail

/// What a call takes as its `activation`: a named one, or a function of one element, as in
/// `linear(x, w, b, [](Expr z) { return pow(relu(z), 2); })`.
///
/// A function is traced here, and its backward is derived. It gets its argument in the
/// `compute_type`, and does not change the dtype of the call's result. Numbers that it captures are
/// fixed now, and cause no recompile. Throws InvalidArgument past the limits of an Epilogue.
class TENFUSE_API ActivationFunction {
 public:
  ActivationFunction(Activation named = Activation::None) : form_{named} {}
  template <std::invocable<Expr> Fn>
  requires std::convertible_to<std::invoke_result_t<Fn, Expr>, Expr> ActivationFunction(Fn fn) {
    trace(fn(Expr::operand(0)));
  }

  /// Nothing for a function.
  std::optional<Activation> named() const {
    return form_.body == nullptr ? std::optional(form_.named) : std::nullopt;
  }
  bool operator==(Activation other) const { return named() == other; }

  /// For the library's own layers.
  const detail::ActivationForm& form() const { return form_; }
  const std::vector<Scalar>& numbers() const { return numbers_; }

 private:
  void trace(const Expr& result);

  detail::ActivationForm form_;
  std::vector<Scalar> numbers_;
};

}  // namespace tenfuse
