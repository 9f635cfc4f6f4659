// A Segment on PyTorch's tensors: one call each way.

#include <nanobind/stl/pair.h>
#include <nanobind/typing.h>

#include <algorithm>

#include "bindings.hpp"
#include "segment.hpp"
#include "tenfuse/binding.hpp"
#include "torch_bridge.hpp"

namespace tenfuse::python {
namespace {

using Tensors = std::vector<Tensor>;
using AnyDict = nb::typed<nb::dict, nb::str, nb::any>;
using AnyList = nb::typed<nb::list, nb::any>;
using AnyTuple = nb::typed<nb::tuple, nb::any, nb::ellipsis>;

constexpr const char* kSegment = "tenfuse.torch";

LayerSettings settings_in(const AnyDict& given) {
  LayerSettings settings;
  const auto read = [&]<class T>(const char* name, T& field) {
    if (given.contains(name)) field = convert<T>(kSegment, given[name]);
  };
  read("activation", settings.activation);
  read("number", settings.number);
  read("is_causal", settings.attention.is_causal);
  read("scale", settings.attention.scale);
  read("enable_gqa", settings.attention.enable_gqa);
  read("dtype", settings.dtype);
  read("axes", settings.axes);
  read("sizes", settings.sizes);
  if (given.contains("epilogue")) settings.epilogue = nb::cast<Epilogue>(given["epilogue"]);
  return settings;
}

int add_step(Segment& segment, std::string_view name, std::vector<int> inputs, int result_count,
             const std::vector<std::pair<int, int64_t>>& shape, const AnyDict& settings) {
  std::vector<Segment::Extent> extents;
  extents.reserve(shape.size());
  for (const auto& [value, size] : shape) extents.push_back({value, size});
  return segment.add_step({&native_layer(name), settings_in(settings), std::move(inputs),
                           std::move(extents), result_count});
}

Tensors borrow_all(TorchCall& call, nb::handle values) {
  Tensors tensors;
  for (nb::handle value : values)
    tensors.push_back(value.is_none() ? Tensor() : call.borrow(value));
  return tensors;
}

/// The index of the one that is the same view of the same memory as `x`, or their count.
size_t index_among(const Tensors& tensors, const Tensor& x) {
  const auto is_same = [&](const Tensor& each) {
    return each.defined() && each.storage() == x.storage() && binding::is_same_view(each, x);
  };
  return std::ranges::find_if(tensors, is_same) - tensors.begin();
}

/// The outputs, those of them that get no gradient, what to save beside the inputs, and the tape.
/// `wanted` ends with a flag for each input, or is empty.
AnyTuple segment_forward(const Segment& segment, const AnyTuple& inputs, const AnyTuple& wanted) {
  TorchCall call;
  Tensors tensors = borrow_all(call, inputs);
  std::vector<bool> flags(tensors.size());
  for (size_t i = 1; i <= std::min(wanted.size(), flags.size()); ++i)
    flags[flags.size() - i] = wanted[wanted.size() - i].ptr() == Py_True;
  const ScopedContext context(call.context());
  Segment::Forward made = without_gil([&] { return segment.forward(std::move(tensors), flags); });

  nb::list outputs;
  nb::list constants;
  nb::list saved;
  for (int i = 0; i < segment.output_count(); ++i) {
    outputs.append(call.hand_over(made.outputs[i]));
    if (!made.tape.values[segment.output_value(i)].is_tracked) constants.append(outputs[i]);
  }
  for (const Tensor& x : made.saved) {
    const size_t index = index_among(made.outputs, x);
    saved.append(index < made.outputs.size() ? nb::object(outputs[index]) : call.hand_over(x));
  }
  return nb::make_tuple(nb::tuple(outputs), constants, saved, std::move(made.tape));
}

/// Empties `saved`, so that each tensor is freed after the last step that reads it.
AnyList segment_backward(const Segment& segment, const Segment::Tape& tape, const AnyTuple& grads,
                         AnyList saved) {
  TorchCall call;
  const Tensors given = borrow_all(call, grads);
  for (size_t i = 0; i < std::min<size_t>(segment.input_count(), saved.size()); ++i) {
    if (tape.values.at(i).first_reader == Segment::kAbsent) saved[i] = nb::none();
  }
  Tensors tensors = borrow_all(call, saved);
  saved.clear();
  call.forget_arguments();
  const ScopedContext context(call.context());
  nb::list gradients;
  for (const Tensor& x :
       without_gil([&] { return segment.backward(tape, std::move(tensors), given); })) {
    if (!x.defined()) {
      gradients.append(nb::none());
    } else if (const size_t index = index_among(given, x); index < given.size()) {
      gradients.append(grads[index]);
    } else {
      gradients.append(call.hand_over(x));
    }
  }
  return gradients;
}

std::vector<bool> unread_inputs(const Segment& segment, const Segment::Tape& tape) {
  std::vector<bool> flags(segment.input_count());
  for (size_t i = 0; i < flags.size(); ++i)
    flags[i] = tape.values.at(i).first_reader == Segment::kAbsent;
  return flags;
}

}  // namespace

void bind_torch_segment(nb::module_& module) {
  const nb::class_<Segment::Tape> tape(module, "_SegmentTape");
  nb::class_<Segment>(module, "_Segment")
      .def(nb::init<uint16_t>(), "input_count"_a)
      .def("add_step", &add_step, "name"_a, "inputs"_a, "result_count"_a, "shape"_a, "settings"_a)
      .def(
          "add_output",
          [](Segment& self, int value, Given<Shape> axes) {
            self.add_output(value, axes.as(kSegment));
          },
          "value"_a, "axes"_a)
      .def("forward", &segment_forward, "inputs"_a, "wanted"_a)
      .def("backward", &segment_backward, "tape"_a, "grads"_a, "saved"_a)
      .def("unread_inputs", &unread_inputs, "tape"_a);
}

}  // namespace tenfuse::python
