#include "tenfuse/ops/einsum.hpp"
#include "bindings.hpp"

namespace tenfuse::python {
namespace {

Tensor einsum_of(Given<std::string> equation, const nb::args& given) {
  // PyTorch also takes the operands as one list.
  const bool is_list =
      given.size() == 1 && (PyList_Check(given[0].ptr()) || PyTuple_Check(given[0].ptr()));
  return without_gil(
      [text = equation.as("einsum"), operands = convert<std::vector<Tensor>>(
                                         "einsum", is_list ? nb::handle(given[0]) : given.ptr())] {
        return einsum(text, operands);
      });
}

Tensor tensordot_of(Given<Tensor> given_x1, Given<Tensor> given_x2, nb::handle axes) {
  constexpr const char* kOp = "tensordot";
  const Tensor x1 = given_x1.as(kOp);
  const Tensor x2 = given_x2.as(kOp);
  if (!PyList_Check(axes.ptr()) && !PyTuple_Check(axes.ptr()))
    return without_gil(
        [&, count = convert<int64_t>(kOp, axes)] { return tensordot(x1, x2, count); });
  const auto lists = convert<std::vector<Shape>>(kOp, axes);
  if (lists.size() != 2) wrong_type(kOp, "a number of axes, or a pair of lists of them", axes);
  return without_gil([&] { return tensordot(x1, x2, lists[0], lists[1]); });
}

}  // namespace

void bind_einsum(nb::module_& module) {
  module.def(
      "einsum", &einsum_of,
      nb::sig("def einsum(equation: str, /, *operands: tenfuse._hints.TensorLike | "
              "collections.abc.Sequence[Tensor]) -> Tensor"),
      "Einstein's notation, as in \"bij,bjk->bik\": a letter for each axis, and a sum over\n"
      "those that the result lacks. A letter twice in one operand takes a diagonal, \"...\"\n"
      "stands for the other axes, and sizes of 1 broadcast. With no \"->\", the result has the\n"
      "letters that occur once, in ASCII order. Operands are paired in a cheap order.");
  module.def(
      "tensordot", &tensordot_of, "x1"_a, "x2"_a, "axes"_a = 2,
      "Sums over the last `axes` axes of `x1` and the first of `x2`, or over a pair of lists\n"
      "of axes. The result has the others.");
  define(module, "vecdot", &vecdot, "x1"_a, "x2"_a, "axis"_a = -1,
         "The dot products of the vectors along `axis` of each. The other axes broadcast.");
}

}  // namespace tenfuse::python
