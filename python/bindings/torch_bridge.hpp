#pragma once

// Runs tenfuse's functions on PyTorch's tensors, stream and memory.

#include "tenfuse/backend.hpp"
#include "torch_api.hpp"

namespace tenfuse::python {

/// One call: borrows its arguments, allocates beside the first of them, and hands results over.
class TorchCall {
 public:
  /// A tensor on the same memory, which holds it.
  Tensor borrow(nb::handle tensor);
  /// For the calls that follow, once the arguments are borrowed.
  ExecutionContext context();
  /// A result is an ordinary tensor that owns its memory: no view, and no foreign deleter, with
  /// which PyTorch would refuse in-place ops and ignore `record_stream`.
  nb::object hand_over(Tensor x) const;
  /// Tells PyTorch of each argument that was written, so that a backward that saved it raises.
  void report_writes() const;
  /// For a call that writes to none: each is then freed with the last tensor that borrows it.
  void forget_arguments() { borrowed_.clear(); }

 private:
  Buffer allocate(Device device, int64_t bytes) const;

  /// Each storage holds its tensor.
  std::vector<std::pair<nb::handle, std::shared_ptr<Storage>>> borrowed_;
  std::optional<Device> device_;
  /// Of each allocation. It is a guess, which spares most results a second tensor.
  DType dtype_ = DType::Float32;
  std::optional<torch::Factory> factory_;
};

}  // namespace tenfuse::python
