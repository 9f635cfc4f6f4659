#pragma once

#include <string>

#include "cuda/rows/lines.hpp"

namespace tenfuse::cuda {

/// Where one GPU's kernels report an index out of range: host memory, so that looking costs no
/// copy. It is never destroyed.
class IndexFaults {
 public:
  explicit IndexFaults(const Context& context);

  arguments::IndexFault* address() const { return fault_; }
  /// Throws IndexOutOfRange if a kernel has reported one since the last call.
  void raise_pending() const;

 private:
  arguments::IndexFault* fault_ = nullptr;
};

std::string index_select_source(int64_t element_bytes);
std::string index_add_source(DType dtype);
std::string atomic_add_source(DType dtype);

void launch_index_select(Context& context, const IndexFaults& faults, const IndexSelectDesc& desc);
void launch_index_add(Context& context, const IndexFaults& faults, const IndexAddDesc& desc);

}  // namespace tenfuse::cuda
