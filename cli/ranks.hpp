#pragma once

// A command as one of the processes that mpirun has started.

#include <cstdint>
#include <string>

#include "tenfuse/device.hpp"

namespace tenfuse::cli {

/// Returns how many there are.
int64_t join_ranks();
/// False once this process has joined as another rank than 0.
bool speaks_for_the_job();

/// As `open_device`, but without an index the ranks of a machine take its GPUs in turn.
Device open_own_device(const std::string& text);
/// Throws InvalidArgument on every rank unless all have the same `facts`.
void check_ranks_agree(const std::string& facts);

}  // namespace tenfuse::cli
