// The ops on tensors, but for the GEMMs.

#include "bindings.hpp"
#include "composites.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/indexing.hpp"
#include "tenfuse/ops/softmax.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::python {
namespace {

/// The public functions are in Python, where they also serve expressions.
void bind_elementwise(nb::module_& module) {
  module.def(
      "_unary",
      [](const char* op, Given<Tensor> x) {
        return without_gil([kind = convert<UnaryOp>("unary", nb::str(op)), x = x.as(op)] {
          return unary(kind, x);
        });
      },
      "op"_a, "x"_a.none());
  module.def(
      "_binary",
      [](const char* op, Given<Operand> a, Given<Operand> b) {
        return without_gil([kind = convert<BinaryOp>("binary", nb::str(op)), a = a.as(op),
                            b = b.as(op)] { return binary(kind, a, b); });
      },
      "op"_a, "a"_a.none(), "b"_a.none());
  module.def(
      "_as_tensor",
      [](const char* op, Given<Tensor> x) {
        if (x.object.is_none()) wrong_type(op, "a tensor", x.object);
        return x.as(op);
      },
      "op"_a, "x"_a.none());
  module.def("_composite", [](const char* op, Given<std::vector<Operand>> list) {
    const nb::tuple given = items_of(op, list.object);
    const Composite* composite = find_composite(op);
    if (composite == nullptr || composite->arity != given.size()) {
      throw InvalidArgument(std::string(op) + ": no elementwise function has this name and arity");
    }
    std::vector<Operand> operands;
    for (const nb::handle each : given) {
      const bool must_be_tensor = operands.empty() && composite->leads_with_tensor;
      operands.push_back(must_be_tensor ? convert<Tensor>(op, each) : convert<Operand>(op, each));
    }
    return without_gil([&] { return composite->on_tensors(operands); });
  });
}

/// For `tenfuse.scalar_op`.
void bind_scalar_ops(nb::module_& module) {
  module.def("_scalar_op_names", [] {
    const auto names = [](auto ops) {
      std::vector<std::string_view> list;
      for (const auto op : ops) list.push_back(name(op));
      return list;
    };
    return std::tuple(names(all<UnaryOp>()), names(all<BinaryOp>()), names(all<ReduceOp>()),
                      names(all<Activation>()));
  });
  define(module, "_eval_unary", static_cast<double (*)(UnaryOp, double)>(&eval));
  define(module, "_eval_binary", static_cast<double (*)(BinaryOp, double, double)>(&eval));
  define(module, "_identity", &identity);
  define(module, "_combine", &combine);
}

void bind_copies(nb::module_& module) {
  define(module, "contiguous", &contiguous, "x"_a, "`x` if it is row-major, else such a copy.");
  define(module, "clone", &clone, "x"_a, "A row-major copy.");
  define(module, "assign", &assign, "target"_a, "source"_a,
         "Writes `source` into `target`, broadcast and converted; it may overlap `target` or be\n"
         "on another device. Where a gradient would be lost this raises InvalidArgument: use\n"
         "`no_grad`, or `where`. So does a read-only or broadcast `target`.");
}

Tensor reshape_or_copy(const Tensor& x, const Shape& shape, std::optional<bool> copy) {
  const Tensor y = reshape(x, shape);
  if (!copy || *copy == (y.storage() != x.storage())) return y;
  if (*copy) return clone(y);
  throw InvalidArgument("reshape: these strides need a copy, which copy=False forbids");
}

void bind_views(nb::module_& module) {
  define(module, "reshape", &reshape_or_copy, "x"_a, "shape"_a, nb::kw_only(),
         "copy"_a = nb::none(),
         "The same elements in row-major order; one size may be -1. A view where strides allow,\n"
         "unless `copy` is True. If it is False, needing a copy raises InvalidArgument.");
  define(module, "permute_dims", &permute_dims, "x"_a, "axes"_a,
         "A view whose axis `i` is axis `axes[i]` of `x`.");
  define(module, "transpose", &transpose, "x"_a, "axis0"_a, "axis1"_a,
         "A view with two axes swapped.");
  define(module, "matrix_transpose", &matrix_transpose, "x"_a,
         "A view with the last two axes swapped.");
  define(module, "slice", &slice, "x"_a, "axis"_a, "start"_a = nb::none(), "stop"_a = nb::none(),
         "step"_a = 1, "The view `start:stop:step` along `axis`; `step` may be negative.");
  define(module, "select", static_cast<Tensor (*)(const Tensor&, int64_t, int64_t)>(&select), "x"_a,
         "axis"_a, "index"_a, "A view of entry `index` along `axis`, which is dropped.");
  define(module, "broadcast_to", &broadcast_to, "x"_a, "shape"_a,
         "A view that repeats `x` by zero strides.");
  define(module, "expand_dims", &expand_dims, "x"_a, "axis"_a = 0,
         "A view with a new axis of size 1.");
}

void bind_reductions(nb::module_& module) {
  const auto reduction = [&](const char* op, auto function, const char* doc) {
    define(module, op, function, "x"_a, "axis"_a = nb::none(), "keepdims"_a = false, doc);
  };
  reduction("mean", &mean, "The mean of a floating tensor; axes are as for `sum`. Empty is NaN.");
  reduction("max", nb::overload_cast<const Tensor&, const Axes&, bool>(&max),
            "The largest; axes are as for `sum`. NaN wins, and ties share the gradient evenly.\n"
            "An empty axis raises InvalidArgument.");
  reduction("min", nb::overload_cast<const Tensor&, const Axes&, bool>(&min),
            "The smallest; otherwise as `max`.");
  reduction("argmax", &argmax,
            "The int64 index of the first NaN, else of the first largest; with no axis, in\n"
            "row-major order.");
  define(module, "reduce", nb::overload_cast<ReduceOp, const Tensor&, const Axes&, bool>(&reduce),
         "op"_a, "x"_a, "axis"_a = nb::none(), "keepdims"_a = false,
         "`sum`, `max`, `min`, `prod` or `logsumexp`, by name.");
}

void bind_rows(nb::module_& module) {
  define(module, "softmax", &softmax, "x"_a, "axis"_a = -1,
         "exp(x) / sum(exp(x)) along `axis`. A row that is all -inf gives NaN.");
  define(module, "log_softmax", &log_softmax, "x"_a, "axis"_a = -1,
         "The logarithm of `softmax`, without its underflow.");
  define(module, "softmax_bwd", &softmax_bwd, "grad"_a, "output"_a, "axis"_a = -1,
         "`output * (grad - sum(grad * output))` along `axis`, in one kernel.");
  define(module, "index_select", &index_select, "x"_a, "axis"_a, "index"_a,
         "The entries `index`, an integer tensor of one axis, of `x` along `axis`.");
  define(module, "index_add", &index_add, "x"_a, "axis"_a, "index"_a, "source"_a,
         "A copy of `x` with entry `j` of `source` added to entry `index[j]` along `axis`.");
}

void bind_type_rules(nb::module_& module) {
  define(module, "itemsize", &itemsize, "dtype"_a, "Bytes per element.");
  define(module, "is_floating", &is_floating, "dtype"_a, "Whether `dtype` is floating-point.");
  define(module, "is_integer", &is_integer, "dtype"_a, "Whether it is neither floating nor bool.");
  define(module, "compute_type", &compute_type, "dtype"_a,
         "The type that arithmetic on `dtype` runs in: float64, float32, int64 or int32.");
  define(module, "promote_types", &promote_types, "a"_a, "b"_a,
         "The dtype of `a + b`, by PyTorch's rules.");
  define(module, "contiguous_strides", &contiguous_strides, "shape"_a,
         "The strides of a row-major tensor, in elements.");
  define(
      module, "broadcast_shapes",
      +[](const Shape& a, const Shape& b) { return broadcast_shapes(a, b); }, "a"_a, "b"_a,
      "The shape of `a + b`. Raises BroadcastIncompatible.");
  module.attr("MAX_RANK") = kMaxRank;
}

}  // namespace

void bind_ops(nb::module_& module) {
  bind_elementwise(module);
  bind_scalar_ops(module);
  bind_copies(module);
  bind_views(module);
  bind_reductions(module);
  bind_rows(module);
  bind_type_rules(module);
}

}  // namespace tenfuse::python
