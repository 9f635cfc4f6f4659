// The statistical, sorting and searching functions, and the questions about dtypes.

#include "tenfuse/ops/statistics.hpp"
#include "bindings.hpp"
#include "tenfuse/dtype_info.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/searching.hpp"
#include "tenfuse/ops/sorting.hpp"

namespace tenfuse::python {
namespace {

using TypedReduction = Tensor (*)(const Tensor&, const Axes&, bool, std::optional<DType>);
using PlainReduction = Tensor (*)(const Tensor&, const Axes&, bool);

void bind_more_reductions(nb::module_& module) {
  const auto reduction = [&](const char* op, auto function, const auto&... rest) {
    define(module, op, function, "x"_a, "axis"_a = nb::none(), "keepdims"_a = false, rest...);
  };
  reduction(
      "sum", TypedReduction{&sum}, "dtype"_a = nb::none(),
      "The sum over one axis, several, or with None all; an empty tuple reduces nothing.\n"
      "Half precision adds up in float32, and integers and bools in int64, unless `x` is first\n"
      "converted to a `dtype`. An empty sum is 0.");
  reduction("prod", &prod, "dtype"_a = nb::none(), "The product; as `sum`, but an empty one is 1.");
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
      "_topk",
      [](Given<Tensor> x, Given<int64_t> k, Given<int64_t> axis, Given<bool> largest) {
        const TopK top =
            without_gil([x = x.as("topk"), k = k.as("topk"), axis = axis.as("topk"),
                         largest = largest.as("topk")] { return topk(x, k, axis, largest); });
        return std::tuple(top.values, top.indices);
      },
      "x"_a.none(), "k"_a.none(), "axis"_a.none(), "largest"_a.none());
}

SearchSide search_side(const std::string& name) {
  if (name == "left") return SearchSide::Left;
  if (name == "right") return SearchSide::Right;
  throw InvalidArgument("searchsorted: there is no side \"" + name + "\"; use left or right");
}

void bind_searching(nb::module_& module) {
  define(module, "argmin", &argmin, "x"_a, "axis"_a = nb::none(), "keepdims"_a = false,
         "The int64 index of the first NaN, else of the first smallest; with no axis, in\n"
         "row-major order.");
  module.def(
      "nonzero",
      [](Given<Tensor> x) {
        return nb::tuple(nb::cast(without_gil([x = x.as("nonzero")] { return nonzero(x); })));
      },
      nb::sig("def nonzero(x: tenfuse._hints.TensorLike) -> tuple[Tensor, ...]"), "x"_a,
      "For each axis, the indices of the elements that are not zero. Waits for the device.");
  define(
      module, "searchsorted",
      +[](const Tensor& x1, const Operand& x2, const std::string& side, const Tensor& sorter) {
        return searchsorted(x1, x2, search_side(side), sorter);
      },
      "x1"_a, "x2"_a, "side"_a = "left", "sorter"_a = nb::none(),
      "Where each of `x2` would go in the sorted vector `x1`: before equal values, or with\n"
      "\"right\" after them. If `x1` is not sorted, `sorter` must be its `argsort`.");
}

void bind_reduction_methods(nb::class_<Tensor>& tensor) {
  const auto method = [&](const char* op, auto function, const auto&... rest) {
    define(tensor, op, function, "axis"_a = nb::none(), "keepdims"_a = false, rest...);
  };
  method("sum", TypedReduction{&sum}, "dtype"_a = nb::none(), "See `tenfuse.sum`.");
  method("prod", &prod, "dtype"_a = nb::none(), "See `tenfuse.prod`.");
  method("all", PlainReduction{&all}, "See `tenfuse.all`.");
  method("any", &any, "See `tenfuse.any`.");
  method("argmin", &argmin, "See `tenfuse.argmin`.");
}

/// The public functions are in Python, where they also take tensors and tuples.
void bind_dtype_info(nb::module_& module) {
  module.def("_finfo", [](Given<DType> dtype) {
    const FloatInfo info = finfo(dtype.as("finfo"));
    return std::tuple(info.bits, info.eps, info.max, info.min, info.smallest_normal);
  });
  module.def("_iinfo", [](Given<DType> dtype) {
    const IntegerInfo info = iinfo(dtype.as("iinfo"));
    return std::tuple(info.bits, info.max, info.min);
  });
  module.def("_isdtype", [](Given<DType> dtype, uint8_t kind) {
    return isdtype(dtype.as("isdtype"), DTypeKind{kind});
  });
  define(module, "_can_cast", &can_cast);
  module.def("_result_type", [](Given<std::vector<Operand>> operands) {
    return result_type(operands.as("result_type"));
  });
}

}  // namespace

void bind_statistics(nb::module_& module, nb::class_<Tensor>& tensor) {
  bind_dtype_info(module);
  bind_reduction_methods(tensor);
  bind_searching(module);
  bind_more_reductions(module);
  bind_scans(module);
  bind_sorting(module);
}

}  // namespace tenfuse::python
