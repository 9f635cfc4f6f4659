#include "segment.hpp"

#include <algorithm>
#include <limits>

#include "tenfuse/binding.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"
#include "tenfuse/storage.hpp"

namespace tenfuse::python {
namespace {

using Tensors = std::vector<Tensor>;
using Tape = Segment::Tape;

constexpr int kAbsent = Segment::kAbsent;
constexpr int kPastTheEnd = std::numeric_limits<int>::max();

/// The call, but for its tensors.
LayerCall call_of(const Segment::Step& step, const Tape& tape) {
  LayerCall call{step.settings};
  for (const int input : step.inputs)
    call.wants.push_back(input != kAbsent && tape.values[input].is_tracked);
  const auto end = call.wants.end() - (step.layer->has_residual ? 1 : 0);
  call.keeps = std::find(call.wants.begin(), end, true) != end;
  for (const auto& [value, size] : step.shape)
    call.shape.push_back(value == kAbsent ? size : tape.values[value].shape[size]);
  return call;
}

}  // namespace

class Segment::ForwardPass {
 public:
  ForwardPass(const Segment& segment, Tensors inputs, const std::vector<bool>& wanted)
      : segment_(segment), values_(segment.last_use_.size()) {
    tape_.values.resize(values_.size());
    for (int i = 0; i < segment.input_count_; ++i) {
      if (!inputs[i].device().is_cpu()) tape_.device = inputs[i].device();
      define(i, std::move(inputs[i]), wanted[i]);
    }
  }

  Forward run() && {
    for (int index = 0; index < std::ssize(segment_.steps_); ++index) take_step(index);
    Forward forward;
    for (const auto& [value, axes] : segment_.outputs_) {
      const Tensor ordered = permute_dims(values_[value], axes);
      forward.outputs.push_back(ordered.is_contiguous() ? values_[value]
                                                        : unpermuted(contiguous(ordered), axes));
    }
    for (int value = segment_.input_count_; value < std::ssize(values_); ++value) {
      if (tape_.values[value].first_reader == kAbsent) continue;
      tape_.saved.push_back(value);
      forward.saved.push_back(values_[value]);
    }
    forward.tape = std::move(tape_);
    return forward;
  }

 private:
  void define(int value, Tensor x, bool is_tracked) {
    if (x.defined()) tape_.values[value] = {x.shape(), x.dtype(), true, is_tracked};
    values_[value] = std::move(x);
  }

  void take_step(int index) {
    const Step& step = segment_.steps_[index];
    LayerCall call = call_of(step, tape_);
    for (const int input : step.inputs)
      call.in.push_back(input == kAbsent ? Tensor() : values_[input]);
    call.out = step.layer->forward(call);

    const bool is_tracked = std::ranges::count(call.wants, true) != 0;
    for (int i = 0; i < step.result_count; ++i) {
      define(step.first_result + i, call.out.at(i), is_tracked);
      if (step.layer->reads == nullptr && call.out[i].storage() == call.in[0].storage())
        tape_.values[step.first_result + i].view_step = index;
    }
    tape_.kept.emplace_back(values_.size(), 0);
    if (call.keeps && step.layer->reads != nullptr) save(index, call);
    for (const int input : step.inputs) release(input, index);
  }

  void save(int index, const LayerCall& call) {
    const Step& step = segment_.steps_[index];
    const Reads reads = step.layer->reads(call);
    for (size_t i = 0; i < reads.inputs.size(); ++i) {
      if (reads.inputs[i] && step.inputs[i] != kAbsent) read(step.inputs[i], index);
    }
    if (reads.result) read(step.first_result, index);
    for (size_t i = step.result_count; i < call.out.size(); ++i) {
      const int value = static_cast<int>(values_.size());
      values_.emplace_back();
      tape_.values.emplace_back();
      define(value, call.out[i], false);
      if (call.out[i].defined()) read(value, index);
      ++tape_.kept.back().second;
    }
  }

  /// The value whose memory a view shares, or else the value itself.
  int base_of(int value) const {
    while (tape_.values[value].view_step != kAbsent)
      value = segment_.steps_[tape_.values[value].view_step].inputs[0];
    return value;
  }

  void read(int value, int index) {
    int& reader = tape_.values[base_of(value)].first_reader;
    if (reader == kAbsent) reader = index;
  }

  /// Lets go of a value that no later step takes. A base stays while a view of it may yet be read.
  void release(int value, int index) {
    if (value == kAbsent || segment_.last_use_[value] > index) return;
    const int base = base_of(value);
    if (value != base) values_[value] = {};
    if (tape_.values[base].first_reader != kAbsent) return;
    for (int other = base; other < std::ssize(segment_.last_use_); ++other) {
      if (segment_.last_use_[other] > index && base_of(other) == base) return;
    }
    values_[base] = {};
  }

  const Segment& segment_;
  Tensors values_;
  Tape tape_;
};

class Segment::BackwardPass {
 public:
  BackwardPass(const Segment& segment, const Tape& tape, Tensors saved)
      : segment_(segment),
        tape_(tape),
        values_(tape.values.size()),
        grads_(segment.last_use_.size()) {
    for (int i = 0; i < std::ssize(saved); ++i) {
      const int value = i < segment.input_count_ ? i : tape.saved[i - segment.input_count_];
      const Tape::Value& form = tape.values.at(value);
      if (form.first_reader == kAbsent) continue;
      if (!saved[i].defined() || saved[i].shape() != form.shape || saved[i].dtype() != form.dtype)
        throw InvalidArgument("tenfuse.torch: a saved tensor has changed its shape or dtype");
      values_[value] = std::move(saved[i]);
    }
  }

  Tensors run(const Tensors& grads) && {
    for (int i = 0; i < segment_.output_count(); ++i) add_to(segment_.output_value(i), grads[i]);
    for (int index = static_cast<int>(segment_.steps_.size()) - 1; index >= 0; --index) {
      take_step(segment_.steps_[index], tape_.kept[index]);
      for (size_t value = 0; value < values_.size(); ++value) {
        if (tape_.values[value].first_reader == index) values_[value] = {};
      }
    }
    grads_.resize(segment_.input_count_);
    return std::move(grads_);
  }

 private:
  void add_to(int value, const Tensor& grad) {
    if (value == kAbsent || !grad.defined() || !tape_.values[value].is_tracked) return;
    const Tape::Value& form = tape_.values[value];
    Tensor own = binding::unbroadcast(grad, form.shape);
    if (own.dtype() != form.dtype) own = own.astype(form.dtype);
    grads_[value] = grads_[value].defined() ? grads_[value] + own : own;
  }

  /// Undefined if it was not saved. A hook may have changed the strides of what was.
  Tensor restored(int value) const {
    const int index = tape_.values[value].view_step;
    if (index == kAbsent) return values_[value];
    const Step& step = segment_.steps_[index];
    Tensor base = restored(step.inputs[0]);
    if (!base.defined()) return base;
    LayerCall call = call_of(step, tape_);
    call.in.push_back(std::move(base));
    return step.layer->forward(call)[value - step.first_result];
  }

  /// The value, or a tensor like it that has no memory.
  Tensor given(int value, bool may_be_read) const {
    if (value == kAbsent || !tape_.values[value].is_defined) return {};
    if (Tensor x = may_be_read ? restored(value) : Tensor(); x.defined()) return x;
    const Tape::Value& form = tape_.values[value];
    const int64_t bytes = form.shape.numel() * itemsize(form.dtype);
    return {std::make_shared<Storage>(tape_.device, nullptr, bytes, Storage::Kind::Borrowed),
            form.dtype, form.shape, contiguous_strides(form.shape)};
  }

  void take_step(const Step& step, std::pair<int, int> kept) {
    const NativeLayer& layer = *step.layer;
    LayerCall call = call_of(step, tape_);
    for (int i = 0; i < step.result_count; ++i)
      call.grads.push_back(std::exchange(grads_[step.first_result + i], {}));
    if (std::ranges::none_of(call.grads, &Tensor::defined)) return;
    if (layer.has_residual) add_to(step.inputs.back(), call.grads[0]);
    if (!call.keeps) return;

    const bool reads = layer.reads != nullptr;
    for (const int input : step.inputs) call.in.push_back(given(input, reads));
    for (int i = 0; i < step.result_count; ++i)
      call.out.push_back(given(step.first_result + i, reads));
    for (int i = 0; i < kept.second; ++i) {
      const Tensor x = given(kept.first + i, true);
      call.out.push_back(x.defined() ? contiguous(x) : x);
    }
    if (layer.accumulates) call.earlier = std::exchange(grads_[step.inputs[0]], {});
    const Tensors found = layer.backward(call);
    for (size_t i = 0; i < found.size(); ++i) add_to(step.inputs[i], found[i]);
  }

  const Segment& segment_;
  const Tape& tape_;
  Tensors values_;
  Tensors grads_;
};

Segment::Segment(int input_count) : input_count_(input_count), last_use_(input_count, kAbsent) {}

void Segment::check_value(int value) const {
  if (value < 0 || value >= std::ssize(last_use_))
    throw InvalidArgument("tenfuse.torch: a segment has no value " + std::to_string(value));
}

int Segment::add_step(Step step) {
  for (const int input : step.inputs) {
    if (input == kAbsent) continue;
    check_value(input);
    last_use_[input] = std::max(last_use_[input], static_cast<int>(steps_.size()));
  }
  for (const Extent& extent : step.shape) {
    if (extent.value != kAbsent) check_value(extent.value);
  }
  step.first_result = static_cast<int>(last_use_.size());
  last_use_.resize(last_use_.size() + step.result_count, kAbsent);
  return steps_.emplace_back(std::move(step)).first_result;
}

void Segment::add_output(int value, const Shape& axes) {
  check_value(value);
  last_use_[value] = kPastTheEnd;
  outputs_.emplace_back(value, axes);
}

Segment::Forward Segment::forward(Tensors inputs, const std::vector<bool>& wanted) const {
  if (std::ssize(inputs) != input_count_ || wanted.size() != inputs.size())
    throw InvalidArgument("tenfuse.torch: these are not the segment's inputs");
  return ForwardPass(*this, std::move(inputs), wanted).run();
}

Tensors Segment::backward(const Tape& tape, Tensors saved, const Tensors& grads) const {
  if (tape.kept.size() != steps_.size() || saved.size() != input_count_ + tape.saved.size() ||
      grads.size() != outputs_.size())
    throw InvalidArgument("tenfuse.torch: the tape or the gradients are not this segment's");
  BackwardPass pass(*this, tape, std::move(saved));
  return std::move(pass).run(grads);
}

}  // namespace tenfuse::python
