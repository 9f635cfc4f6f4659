#include "tenfuse/ops/rotary.hpp"

#include "bindings.hpp"

namespace tenfuse::python {
namespace {

using In = const Tensor&;

Tensor rotary_forward(In x, In cos, In sin, std::optional<int64_t> rotary_dim, bool interleaved) {
  return rotary_embedding(x, cos, sin, {rotary_dim, interleaved});
}

Tensor rotate_and_store(In query, In key, In value, In cos, In sin, In keys, In values,
                        const Operand& start, std::optional<int64_t> rotary_dim, bool interleaved) {
  return rotate_and_cache(query, key, value, cos, sin, keys, values, start,
                          {rotary_dim, interleaved});
}

std::vector<std::optional<Tensor>> rotary_gradients(In grad, In x, In cos, In sin,
                                                    std::optional<int64_t> rotary_dim,
                                                    bool interleaved, const Strides& strides) {
  const auto d = steps::rotary_backward(grad, x, cos, sin, {rotary_dim, interleaved}, strides);
  return {d.x, if_defined(d.cos), if_defined(d.sin)};
}

}  // namespace

void bind_rotary(nb::module_& module) {
  define(module, "rotary_embedding", &rotary_forward, "x"_a, "cos"_a, "sin"_a, nb::kw_only(),
         "rotary_dim"_a = nb::none(), "interleaved"_a = false,
         "Turns the first R = `rotary_dim` features of `x`, [..., L, D], or all: each pair (a, b)\n"
         "becomes `(a * cos - b * sin, b * cos + a * sin)`. The pairs are (i, i + R/2), or\n"
         "(2i, 2i + 1) if `interleaved`. `cos` and `sin` end in [L, R/2], and have two axes or as\n"
         "many as `x`. They may also end in [L, R], with an entry for each feature. The result\n"
         "has the dtype of `x`, and its order of axes in memory.");
  define(module, "rotate_and_cache", &rotate_and_store, "query"_a, "key"_a, "value"_a, "cos"_a,
         "sin"_a, "keys"_a, "values"_a, "start"_a, nb::kw_only(), "rotary_dim"_a = nb::none(),
         "interleaved"_a = false,
         "Stores the turned `key` in `keys` and `value` in `values`, from row `start` on, and\n"
         "returns the turned `query`: one kernel on CUDA. All are [batch, heads, rows, width].\n"
         "`start` is a number, or an integer tensor with one value or one for each sequence.");
  define(module, "_rotary_backward", &rotary_gradients, "grad"_a, "x"_a.none(), "cos"_a, "sin"_a,
         "rotary_dim"_a.none(), "interleaved"_a, "strides"_a);
}

}  // namespace tenfuse::python
