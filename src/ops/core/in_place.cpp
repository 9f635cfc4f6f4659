// Writes to memory that backward may still need: by an operator in place, or by another library.

#include "ops/core/in_place.hpp"

#include "autograd/kept.hpp"
#include "autograd/leaf.hpp"
#include "core/layout.hpp"
#include "ops/core/check.hpp"
#include "ops/core/replay.hpp"
#include "tenfuse/binding.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/quantized.hpp"

namespace tenfuse {
namespace {

/// `x` on a storage of its own, which shares the memory and keeps `owner` alive.
Tensor alias(const Tensor& x, const std::shared_ptr<void>& owner, bool read_only) {
  const Storage& storage = *x.storage();
  return {std::make_shared<Storage>(x.device(), Buffer(owner, storage.handle()), storage.bytes(),
                                    read_only ? Storage::Kind::ReadOnly : Storage::Kind::Borrowed),
          x.dtype(), x.shape(), x.strides(), x.byte_offset()};
}

struct Loan {
  std::shared_ptr<Storage> storage;
  std::shared_ptr<void> exposure{};
};

/// Whether `x` came from `Tensor::grad`.
bool is_gradient(const Tensor& x) { return x.state().base.lock().get() == &x.state(); }

}  // namespace

Tensor snapshot(const Tensor& x) {
  Shape distinct = x.shape();
  for (int64_t axis = 0; axis < x.ndim(); ++axis) {
    if (x.strides()[axis] == 0 && distinct[axis] > 1) distinct[axis] = 1;
  }
  const Tensor copy = clone(Tensor(x.storage(), x.dtype(), distinct, x.strides(), x.byte_offset()));
  Strides strides = copy.strides();
  for (int64_t axis = 0; axis < x.ndim(); ++axis) {
    if (distinct[axis] != x.shape()[axis]) strides[axis] = 0;
  }
  return alias(Tensor(copy.storage(), x.dtype(), x.shape(), strides), copy.storage(), true);
}

void check_recordable_in_place(const char* op, const Tensor& target) {
  constexpr const char* kAdvice = "use no_grad, or make a new tensor, as in `a = a + b`";
  if (target.requires_grad() && target.is_leaf()) {
    fail<InvalidArgument>(
        op, "a leaf that requires a gradient cannot be changed in place; use no_grad");
  }
  if (autograd::must_stay_a_leaf(target)) {
    fail<InvalidArgument>(op, "the right side requires a gradient, which a write to a frozen ",
                          "parameter or a buffer cannot record; ", kAdvice);
  }
  if (is_gradient(target)) return;
  if (!target.state().base.expired()) {
    fail<InvalidArgument>(op, "a write through a view is not recorded, and a tensor here ",
                          "requires a gradient; ", kAdvice);
  }
  if (!target.is_leaf() || is_repeating()) return;
  check_writable_tensor(op, target);
  // A checkpoint's inputs are among the kept tensors.
  if (target.storage().use_count() > 1 + autograd::count_kept(target)) {
    fail<InvalidArgument>(op, "the right side requires a gradient, which the views and arrays ",
                          "that share the target's memory would miss; ", kAdvice);
  }
}

void record_in_place(Tensor& target, const Tensor& result) {
  if (is_gradient(target)) {
    // As with `set_grad`, a gradient stays outside the graph.
    assign(target, result.detach());
  } else if (!target.is_leaf()) {
    target = result;
  } else if (is_checkpointing()) {
    // The second run must find the old values where the first did.
    target.state() = result.state();
  } else {
    autograd::snapshot_kept(target, snapshot);
    assign(target, result.detach());
    target.state().edge = result.state().edge;
  }
}

Tensor binding::borrowed(const Tensor& x) {
  if (is_quantized(x)) return x;
  if (is_checkpointing()) {
    const Tensor first = repeatable([&] { return snapshot(x); });
    if (first.shape() != x.shape() || first.dtype() != x.dtype()) {
      fail<InvalidArgument>("checkpoint",
                            "the function used other arrays in backward than at first");
    }
    // Writable, as the function may write to the array again.
    if (is_repeating()) return alias(first, first.storage(), x.storage()->read_only());
  }
  const auto loan = std::make_shared<Loan>(Loan{x.storage()});
  Tensor result = alias(x, loan, x.storage()->read_only());
  loan->exposure = autograd::expose(*result.storage(), snapshot);
  return result;
}

Tensor binding::lent(const Tensor& x) {
  if (x.storage()->read_only()) return x.detach();
  const auto loan =
      std::make_shared<Loan>(Loan{x.storage(), autograd::expose(*x.storage(), snapshot)});
  autograd::snapshot_kept(x, snapshot);
  return alias(x, loan, false);
}

bool binding::is_same_view(const Tensor& a, const Tensor& b) { return tenfuse::is_same_view(a, b); }

Tensor binding::read_only(const Tensor& x) {
  Tensor result = alias(x, x.storage(), true);
  result.state().edge = x.state().edge;
  return result;
}

}  // namespace tenfuse
