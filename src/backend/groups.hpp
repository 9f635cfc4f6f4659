#pragma once

#include "tenfuse/backend.hpp"
#include "tenfuse/grouped_gemm_descriptor.hpp"

namespace tenfuse {

/// Waits for the ends, and gives each group to `backend.gemm`.
void run_each_group(Backend& backend, const GroupedGemmDesc& desc);

/// Fills the outputs with zeros from `first_row` on, where M is grouped.
void zero_rows(Backend& backend, const GroupedGemmDesc& desc, int64_t first_row);

}  // namespace tenfuse
