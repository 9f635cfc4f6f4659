#include "composites.hpp"

#include <algorithm>
#include <utility>

#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::python {
namespace {

/// `Function` takes a `First`, and then the operands `Rest + 1`.
template <class First, class Function, size_t... Rest>
constexpr Composite composite(const char* name, std::index_sequence<Rest...> /*rest*/) {
  constexpr bool kLeads = std::same_as<First, Tensor>;
  return {name, 1 + sizeof...(Rest), kLeads,
          [](const std::vector<Operand>& in) {
            if constexpr (kLeads) {
              return Function{}(in[0].tensor(), in[Rest + 1]...);
            } else {
              return Function{}(in[0], in[Rest + 1]...);
            }
          },
          [](const std::vector<Expr>& in) { return Function{}(in[0], in[Rest + 1]...); }};
}

#define TENFUSE_COMPOSITE(function, First, arity)                                \
  composite<First, decltype([](const auto&... in) { return function(in...); })>( \
      #function, std::make_index_sequence<(arity)-1>())

constexpr Composite kComposites[] = {
    TENFUSE_COMPOSITE(where, Tensor, 3),       TENFUSE_COMPOSITE(clip, Tensor, 3),
    TENFUSE_COMPOSITE(tan, Tensor, 1),         TENFUSE_COMPOSITE(rsqrt, Tensor, 1),
    TENFUSE_COMPOSITE(isinf, Tensor, 1),       TENFUSE_COMPOSITE(signbit, Tensor, 1),
    TENFUSE_COMPOSITE(imag, Tensor, 1),        TENFUSE_COMPOSITE(logical_and, Operand, 2),
    TENFUSE_COMPOSITE(logical_or, Operand, 2), TENFUSE_COMPOSITE(logical_xor, Operand, 2),
    TENFUSE_COMPOSITE(softplus, Tensor, 3),    TENFUSE_COMPOSITE(leaky_relu, Tensor, 2),
    TENFUSE_COMPOSITE(elu, Tensor, 2),
};

}  // namespace

const Composite* find_composite(std::string_view name) {
  const Composite* found = std::ranges::find(kComposites, name, &Composite::name);
  return found == std::end(kComposites) ? nullptr : found;
}

}  // namespace tenfuse::python
