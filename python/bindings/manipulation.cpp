// The functions that join, cut, rearrange, pad and gather, and those that make patterns.

#include "tenfuse/ops/manipulation.hpp"
#include "bindings.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/gather.hpp"
#include "tenfuse/ops/pad.hpp"
#include "tenfuse/ops/patterns.hpp"

namespace tenfuse::python {
namespace {

using Tensors = std::vector<Tensor>;
using MaybeInteger = std::optional<int64_t>;

PadMode pad_mode(const std::string& name) {
  if (name == "constant") return PadMode::Constant;
  if (name == "reflect") return PadMode::Reflect;
  if (name == "replicate" || name == "edge") return PadMode::Replicate;
  if (name == "circular" || name == "wrap") return PadMode::Circular;
  throw InvalidArgument("pad: there is no mode \"" + name +
                        "\"; use constant, reflect, replicate (edge) or circular (wrap)");
}

GridIndexing grid_indexing(const std::string& name) {
  if (name == "xy") return GridIndexing::Xy;
  if (name == "ij") return GridIndexing::Ij;
  throw InvalidArgument("meshgrid: there is no indexing \"" + name + "\"; use xy or ij");
}

Tensor concat_or_flatten(const Tensors& arrays, MaybeInteger axis) {
  if (axis) return concat(arrays, *axis);
  Tensors vectors = arrays;
  for (Tensor& x : vectors) x = flatten(x);
  return concat(vectors, 0);
}

Tensors split_by(Given<Tensor> given_x, nb::handle sizes, Given<int64_t> given_axis) {
  const Tensor x = given_x.as("split");
  const int64_t axis = given_axis.as("split");
  if (tensor_in(sizes) == nullptr && nb::hasattr(sizes, "__iter__"))
    return split(x, convert<std::vector<int64_t>>("split", sizes), axis);
  return split(x, convert<int64_t>("split", sizes), axis);
}

void bind_joining(nb::module_& module) {
  define(module, "concat", &concat_or_flatten, "arrays"_a, "axis"_a.none() = 0,
         "The tensors one after another along `axis`, or with None flattened. Dtypes promote.");
  define(module, "stack", &stack, "arrays"_a, "axis"_a = 0,
         "Tensors of one shape as the entries of a new axis.");
  define(module, "unstack", &unstack, "x"_a, "axis"_a = 0,
         "A view of each entry along `axis`, which is dropped.");
  module.def(
      "split", &split_by, "x"_a, "sizes"_a, "axis"_a = 0,
      "Views of the pieces along `axis`, as in PyTorch: `sizes` lists their sizes, or is the\n"
      "size of each, but for a shorter last one.");
  define(module, "roll", &roll, "x"_a, "shift"_a, "axis"_a = nb::none(),
         "The entries moved `shift` places up each axis, and around its end. With no axis, they\n"
         "move in row-major order.");
  define(module, "repeat", &repeat, "x"_a, "repeats"_a, "axis"_a = nb::none(),
         "Each entry along `axis` so many times, or with no axis each element in row-major order.\n"
         "`repeats` is an integer, or a tensor with one for each entry.");
  define(module, "tile", &tile, "x"_a, "repetitions"_a,
         "The whole of `x`, so many times along each axis.");
  define(
      module, "pad",
      +[](const Tensor& x, const std::vector<int64_t>& widths, const std::string& mode,
          Scalar value) { return pad(x, widths, pad_mode(mode), value); },
      "x"_a, "pad"_a, "mode"_a = "constant", "value"_a = 0,
      "A copy with more entries at the ends of its axes. As in PyTorch, `pad` is (before, after)\n"
      "for the last axis, then for the one before, and so on; a negative width crops. `mode` is\n"
      "\"constant\", \"reflect\", \"replicate\" (or \"edge\") or \"circular\" (or \"wrap\").");
}

void bind_rearranging(nb::module_& module) {
  define(module, "flatten", &flatten, "x"_a, "start_axis"_a = 0, "end_axis"_a = -1,
         "Merges the axes from `start_axis` to `end_axis`. A view where strides allow.");
  define(module, "squeeze", nb::overload_cast<const Tensor&, const Axes&>(&squeeze), "x"_a,
         "axis"_a = nb::none(),
         "A view without the named axes of size 1, or with None without any.");
  define(module, "flip", &flip, "x"_a, "axis"_a = nb::none(),
         "A view with the entries reversed along one axis, several, or with None all.");
  define(module, "moveaxis", &moveaxis, "x"_a, "source"_a, "destination"_a,
         "A view with each `source` axis at its `destination`. The others keep their order.");
  define(module, "diagonal", &diagonal, "x"_a, "offset"_a = 0, "axis1"_a = 0, "axis2"_a = 1,
         "A view of the elements [i, i + offset] of two axes, as a new last axis.");
  module.def(
      "broadcast_arrays",
      [](const nb::args& arrays) {
        return broadcast_arrays(convert<Tensors>("broadcast_arrays", arrays));
      },
      nb::sig("def broadcast_arrays(*arrays: tenfuse._hints.TensorLike) -> list[Tensor]"),
      "A view of each tensor, broadcast to the shape of their sum.");
}

void bind_patterns(nb::module_& module) {
  define(
      module, "eye",
      +[](int64_t n_rows, MaybeInteger n_cols, int64_t k, std::optional<DType> dtype, Device device,
          bool requires_grad) {
        return eye(n_rows, n_cols, k, {dtype, device, requires_grad});
      },
      "n_rows"_a, "n_cols"_a = nb::none(), "k"_a = 0, nb::kw_only(), "dtype"_a = nb::none(),
      "device"_a = nb::none(), "requires_grad"_a = false,
      "A matrix, square by default, of ones at [i, i + k] and zeros elsewhere.");
  define(
      module, "linspace",
      +[](double start, double stop, int64_t num, bool endpoint, std::optional<DType> dtype,
          Device device, bool requires_grad) {
        return linspace(start, stop, num, endpoint, {dtype, device, requires_grad});
      },
      "start"_a, "stop"_a, "num"_a, nb::kw_only(), "endpoint"_a = true, "dtype"_a = nb::none(),
      "device"_a = nb::none(), "requires_grad"_a = false,
      "`num` evenly spaced numbers from `start` to `stop`, or without `endpoint` short of it.");
  module.def(
      "meshgrid",
      [](const nb::args& arrays, Given<std::string> indexing) {
        return meshgrid(convert<Tensors>("meshgrid", arrays),
                        grid_indexing(indexing.as("meshgrid")));
      },
      "arrays"_a, "indexing"_a = "xy",
      nb::sig("def meshgrid(*arrays: tenfuse._hints.TensorLike, indexing: str = 'xy') -> "
              "list[Tensor]"),
      "A view of each vector, broadcast to the grid of them all. \"ij\" keeps the order of the\n"
      "axes, and \"xy\" swaps the first two.");
  define(module, "tril", &tril, "x"_a, "k"_a = 0,
         "The matrices of the last two axes, with zeros above the elements [i, i + k].");
  define(module, "triu", &triu, "x"_a, "k"_a = 0,
         "The matrices of the last two axes, with zeros below the elements [i, i + k].");
}

void bind_gathering(nb::module_& module) {
  define(module, "take", &take, "x"_a, "indices"_a, "axis"_a = nb::none(),
         "The entries `indices` along `axis`, which the axes of `indices` replace. With no axis,\n"
         "`x` is read in row-major order. A negative index counts from the end.");
  define(
      module, "take_along_axis", &take_along_axis, "x"_a, "indices"_a, "axis"_a = -1,
      "`x[i, indices[i, j]]`, for axis 1 of two. The other axes broadcast, and a negative index\n"
      "counts from the end.");
  define(module, "gather", &gather, "x"_a, "axis"_a, "index"_a,
         "`x[i, index[i, j]]`, for axis 1 of two. Nothing broadcasts, and no index is negative.");
  define(module, "scatter_add", &scatter_add, "x"_a, "axis"_a, "index"_a, "source"_a,
         "A copy of `x` with `source[i, j]` added at `[i, index[i, j]]`, for axis 1 of two.");
  define(
      module, "scatter", &scatter, "x"_a, "axis"_a, "index"_a, "source"_a,
      "A copy of `x` with `source[i, j]`, or a number, at `[i, index[i, j]]`, for axis 1 of two.\n"
      "Of equal indices the last wins.");
}

}  // namespace

void bind_manipulation(nb::module_& module) {
  bind_joining(module);
  bind_rearranging(module);
  bind_patterns(module);
  bind_gathering(module);
}

}  // namespace tenfuse::python
