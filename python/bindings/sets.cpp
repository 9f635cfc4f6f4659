// Sets, masks, random integers and logsumexp.

#include "tenfuse/ops/sets.hpp"
#include "bindings.hpp"
#include "tenfuse/ops/logsumexp.hpp"
#include "tenfuse/ops/masks.hpp"
#include "tenfuse/ops/sampling.hpp"

namespace tenfuse::python {
namespace {

/// The members that it found. The public functions are in Python, where those have names.
template <auto Find>
std::vector<Tensor> unique_members(const Tensor& x) {
  const Unique found = Find(x);
  std::vector<Tensor> members = {found.values, found.indices, found.inverse_indices, found.counts};
  std::erase_if(members, [](const Tensor& member) { return !member.defined(); });
  return members;
}

void bind_masks(nb::module_& module, nb::class_<Tensor>& tensor) {
  constexpr auto kMaskedFill =
      nb::overload_cast<const Tensor&, const Tensor&, const Operand&>(&masked_fill);
  define(module, "masked_fill", kMaskedFill, "x"_a, "mask"_a, "value"_a,
         "`x`, in its own dtype, with `value` wherever the bool `mask` holds.");
  define(tensor, "masked_fill", kMaskedFill, "mask"_a, "value"_a, "See `tenfuse.masked_fill`.");
  define(module, "one_hot", &one_hot, "x"_a, "num_classes"_a = -1,
         "int64 zeros with a new last axis, which has a 1 at each class of `x`. By default there\n"
         "is one more class than the largest, which waits for the device.");
  const auto comparison = [&](const char* op, auto function, const char* doc) {
    define(module, op, function, "a"_a, "b"_a, "rtol"_a = 1e-5, "atol"_a = 1e-8,
           "equal_nan"_a = false, doc);
  };
  comparison("isclose", &isclose,
             "Whether the two are equal, or finite with `|a - b| <= atol + rtol * |b|`.");
  comparison("allclose", &allclose, "Whether `isclose` holds everywhere. Waits for the device.");
}

void bind_sampling(nb::module_& module) {
  define(
      module, "_randint",
      +[](int64_t low, int64_t high, const Shape& shape, const Generator& generator,
          std::optional<DType> dtype, Device device) {
        return randint(low, high, shape, {dtype, device}, generator);
      },
      "low"_a, "high"_a, "size"_a, "generator"_a.none(), "dtype"_a.none(), "device"_a.none());
  define(module, "multinomial", &multinomial, "weights"_a, "num_samples"_a, "replacement"_a = false,
         nb::kw_only(), "generator"_a = nb::none(),
         "int64 indices into a vector, or each row of a matrix, drawn in proportion to its\n"
         "weights. It waits for the device, and raises InvalidArgument if a weight is negative or\n"
         "not finite, or too few are positive.");
}

}  // namespace

void bind_sets(nb::module_& module, nb::class_<Tensor>& tensor) {
  define(module, "unique_values", &unique_values, "x"_a,
         "The distinct values, in ascending order; each NaN is one. Waits for the device.");
  define(module, "_unique_counts", &unique_members<unique_counts>, "x"_a);
  define(module, "_unique_inverse", &unique_members<unique_inverse>, "x"_a);
  define(module, "_unique_all", &unique_members<unique_all>, "x"_a);
  define(module, "isin", &isin, "x1"_a, "x2"_a, nb::kw_only(), "invert"_a = false,
         "Whether each of `x1` is among `x2`, or with `invert` is not. One may be a number.");
  define(module, "bincount", &bincount, "x"_a, "weights"_a = nb::none(), "minlength"_a = 0,
         "How often each number from 0 to the largest, or to `minlength - 1`, is in the integer\n"
         "vector `x`; or the `sum` of its `weights`. Waits for the device.");
  define(module, "logsumexp", static_cast<Tensor (*)(const Tensor&, const Axes&, bool)>(&logsumexp),
         "x"_a, "axis"_a = nb::none(), "keepdims"_a = false,
         "`log(sum(exp(x)))` with no overflow; axes are as for `sum`. Of nothing, or of -inf\n"
         "alone, it is -inf, with a gradient of 0.");
  bind_masks(module, tensor);
  bind_sampling(module);
}

}  // namespace tenfuse::python
