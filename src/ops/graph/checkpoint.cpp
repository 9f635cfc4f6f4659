// The first run records the usual graph, but with a slot in place of each saved tensor. When
// backward meets an empty slot, a second run fills them all, in the order of saving.

#include "tenfuse/ops/checkpoint.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "autograd/reads.hpp"
#include "autograd/saved.hpp"
#include "backend/dispatch.hpp"
#include "core/fail.hpp"
#include "ops/core/replay.hpp"
#include "ops/graph/callbacks.hpp"
#include "tenfuse/autograd.hpp"

namespace tenfuse {
namespace {

constexpr const char* kOp = "checkpoint";

/// The memory that a run's kernels touch, whether or not their ops are recorded.
class Footprint {
 public:
  void note(const View& view, Access access) {
    uses_[view.storage->weak_from_this()].is_source &= access == Access::Read;
  }

  /// Leaves as sources what the run found and only read. Its inputs have a check of their own.
  void finish(const std::vector<Tensor>& inputs) {
    for (const Tensor& input : inputs) {
      if (input.defined()) uses_[input.storage()].is_source = false;
    }
    std::erase_if(uses_, [](const auto& entry) { return entry.first.expired(); });
    for (auto& [watched, use] : uses_) {
      if (const auto storage = watched.lock()) use.version = storage->version();
    }
  }

  bool has_changed() const {
    return std::ranges::any_of(uses_, [](const auto& entry) {
      const auto storage = entry.first.lock();
      return entry.second.is_source && storage != nullptr &&
             storage->version() != entry.second.version;
    });
  }

  bool has_source_outside(const Footprint& other) const {
    return std::ranges::any_of(uses_, [&](const auto& entry) {
      return entry.second.is_source && !other.uses_.contains(entry.first);
    });
  }

 private:
  struct Use {
    bool is_source = true;
    uint64_t version = 0;
  };

  std::map<std::weak_ptr<Storage>, Use, std::owner_less<>> uses_;
};

struct Segment;

struct Slot final : autograd::Deferred {
  explicit Slot(std::shared_ptr<Segment> segment) : segment(std::move(segment)) {}
  Tensor get() override;

  std::shared_ptr<Segment> segment;
  Tensor value;
};

/// One checkpointed call. It lives as long as any of its slots.
struct Segment : Checkpointed {
  struct Entry {
    std::weak_ptr<Slot> slot;
    Shape shape;
    DType dtype;
  };

  std::vector<Entry> entries;
  /// The random state that the first run took.
  std::vector<Tensor> draws;
  autograd::LeafReads captured;
  Footprint footprint;
  std::recursive_mutex mutex;
  bool running = false;
};

[[noreturn]] void fail_to_repeat() {
  fail<InvalidArgument>(kOp,
                        "the function ran other ops in backward than at first; change no mode and "
                        "no requires_grad between the two");
}

class Run;
thread_local Run* innermost = nullptr;

/// The scope of a run of a segment's function.
class Run final : public autograd::SaveHook {
 public:
  Run(std::shared_ptr<Segment> segment, Footprint& footprint, bool repeats)
      : segment_(std::move(segment)),
        reading_(segment_->captured),
        observer_([&footprint](const View& view, Access access) { footprint.note(view, access); }),
        repeats_(repeats),
        outer_(std::exchange(innermost, this)) {
    segment_->running = true;
  }
  ~Run() override {
    segment_->running = false;
    innermost = outer_;
  }

  std::shared_ptr<autograd::Deferred> defer(const Tensor& tensor) override {
    std::vector<Segment::Entry>& entries = segment_->entries;
    if (!repeats_) {
      auto slot = std::make_shared<Slot>(segment_);
      entries.push_back({slot, tensor.shape(), tensor.dtype()});
      return slot;
    }
    if (has_filled_all()) fail_to_repeat();
    const Segment::Entry& entry = entries[filled_++];
    if (entry.shape != tensor.shape() || entry.dtype != tensor.dtype()) fail_to_repeat();
    if (const std::shared_ptr<Slot> slot = entry.slot.lock()) slot->value = tensor.detach();
    return nullptr;
  }

  Tensor draw(const std::function<Tensor()>& make) {
    std::vector<Tensor>& draws = segment_->draws;
    if (!repeats_) return draws.emplace_back(outer_ != nullptr ? outer_->draw(make) : make());
    if (drawn_ == draws.size()) fail_to_repeat();
    return draws[drawn_++];
  }

  bool repeats() const { return repeats_ || (outer_ != nullptr && outer_->repeats()); }
  bool has_filled_all() const { return filled_ == segment_->entries.size(); }
  bool has_drawn_all() const { return drawn_ == segment_->draws.size(); }

 private:
  std::shared_ptr<Segment> segment_;
  autograd::LeafReads::Scope reading_;
  ViewObserver observer_;
  bool repeats_;
  Run* outer_;
  size_t filled_ = 0;
  size_t drawn_ = 0;
};

void repeat(const std::shared_ptr<Segment>& segment) {
  if (segment->running) fail<InvalidArgument>(kOp, "the function must not call backward or grad");
  if (segment->captured.have_changed() || segment->footprint.has_changed()) {
    fail<InvalidArgument>(kOp, "a tensor that the function reads has been changed in place since ",
                          "its first run; change it after backward");
  }
  std::vector<Tensor> inputs;
  inputs.reserve(segment->inputs.size());
  for (const autograd::SavedTensor& input : segment->inputs) inputs.push_back(input.restore(kOp));
  const GradMode mode(true);
  try {
    Footprint second;
    Run run(segment, second, true);
    segment->function(inputs);
    if (!run.has_filled_all() || !run.has_drawn_all()) fail_to_repeat();
    second.finish(inputs);
    // Either alone is harmless: a cache that the first run filled, or a constant made anew.
    if (second.has_source_outside(segment->footprint) &&
        segment->footprint.has_source_outside(second)) {
      fail<InvalidArgument>(kOp, "the function read another tensor in backward than at first; ",
                            "pass a tensor that gets replaced as an argument");
    }
  } catch (...) {
    for (const Segment::Entry& entry : segment->entries) {
      if (const std::shared_ptr<Slot> slot = entry.slot.lock()) slot->value = {};
    }
    throw;
  }
}

Tensor Slot::get() {
  const std::lock_guard lock(segment->mutex);
  if (!value.defined()) repeat(segment);
  return std::exchange(value, {});
}

}  // namespace

Tensor repeatable(const std::function<Tensor()>& draw) {
  return innermost != nullptr ? innermost->draw(draw) : draw();
}

std::shared_ptr<const Checkpointed> checkpoint_of(const autograd::Deferred& saved) {
  const auto* slot = dynamic_cast<const Slot*>(&saved);
  return slot != nullptr ? slot->segment : nullptr;
}

bool is_checkpointing() { return innermost != nullptr; }
bool is_repeating() { return innermost != nullptr && innermost->repeats(); }

std::vector<Tensor> checkpoint(const TensorFunction& function, const std::vector<Tensor>& inputs) {
  if (function == nullptr) fail<InvalidArgument>(kOp, "the function is empty");
  if (!is_grad_enabled()) return function(inputs);
  const auto segment = std::make_shared<Segment>();
  segment->function = function;
  for (const Tensor& input : inputs) segment->inputs.emplace_back(input);
  Run run(segment, segment->footprint, false);
  std::vector<Tensor> outputs = function(inputs);
  segment->footprint.finish(inputs);
  // The inputs are saved tensors, which have their own check and may move to a snapshot.
  for (const Tensor& input : inputs) {
    if (input.defined()) segment->captured.ignore(input);
  }
  return outputs;
}

}  // namespace tenfuse
