// The statistical, sorting and searching functions.

#include "tenfuse/ops/statistics.hpp"
#include "bindings.hpp"
#include "tenfuse/ops/sorting.hpp"

namespace tenfuse::python {
namespace {

using TypedReduction = Tensor (*)(const Tensor&, const Axes&, bool, std::optional<DType>);
using PlainReduction = Tensor (*)(const Tensor&, const Axes&, bool);

void bind_more_reductions(nb::module_& module) {
  const auto reduction = [&](const char* op, auto function, const auto&... rest) {
    define(module, op, function, "x"_a, "axis"_a = nb::none(), "keepdims"_a = false, rest...);
  };
  reduction("sum", TypedReduction{&sum}, "dtype"_a = nb::none(),
            "The sum over one axis, several, or with None all; an empty tuple reduces nothing.\n"
            "Halves add up in float32, and integers and bools in int64, unless `x` is first\n"
            "converted to a `dtype`. An empty sum is 0.");
  reduction(
      "var", &var, "correction"_a = 0.0,
      "The variance: the squared distances from the mean, added up and divided by their count\n"
      "less `correction` (which in PyTorch defaults to 1). Axes are as for `sum`.");
  reduction("std", &tenfuse::std, "correction"_a = 0.0, "The root of `var`.");
  reduction("all", PlainReduction{&all}, "Whether no element is zero; axes are as for `sum`.");
  reduction("any", &any, "Whether some element is not zero; axes are as for `sum`.");
  reduction("count_nonzero", &count_nonzero, "How many elements are not zero, as int64.");
}

void bind_scans(nb::module_& module) {
  const auto scan = [&](const char* op, auto function, const char* doc) {
    define(module, op, function, "x"_a, "axis"_a = nb::none(), "dtype"_a = nb::none(),
           "include_initial"_a = false, doc);
  };
  scan("cumulative_sum", &cumulative_sum,
       "The running sums along `axis`, which a vector does not need. Integers and bools give "
       "int64,\n"
       "unless a `dtype` is named. `include_initial` puts a 0 in front.");
  scan("cumulative_prod", &cumulative_prod,
       "As `cumulative_sum`, with products, and a 1 in front.");
  define(module, "diff", &diff, "x"_a, "axis"_a = -1, "n"_a = 1, "prepend"_a = nb::none(),
         "append"_a = nb::none(),
         "Each entry minus the one before it, `n` times over; for bools, whether they differ.\n"
         "`prepend` and `append` are joined to `x` first.");
}

template <auto Sort>
Tensor stably(const Tensor& x, int64_t axis, bool descending, bool /*stable*/) {
  return Sort(x, axis, descending);
}

void bind_sorting(nb::module_& module) {
  const auto sorting = [&](const char* op, auto function, const char* doc) {
    define(module, op, function, "x"_a, "axis"_a = -1, "descending"_a = false, "stable"_a = true,
           doc);
  };
  sorting("sort", &stably<sort>,
          "The values in order along `axis`. NaN is the largest, and the sort is always stable.");
  sorting("argsort", &stably<argsort>, "The int64 indices that `sort` takes the values from.");
  module.def(
      "_topk", [](Given<Tensor> x, Given<int64_t> k, Given<int64_t> axis, Given<bool> largest) {
        const TopK top =
            without_gil([x = x.as("topk"), k = k.as("topk"), axis = axis.as("topk"),
                         largest = largest.as("topk")] { return topk(x, k, axis, largest); });
        return std::tuple(top.values, top.indices);
      });
}

}  // namespace

void bind_statistics(nb::module_& module) {
  bind_more_reductions(module);
  bind_scans(module);
  bind_sorting(module);
}

}  // namespace tenfuse::python
