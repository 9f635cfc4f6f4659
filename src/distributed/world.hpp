#pragma once

#include <cstdint>
#include <functional>

#include "distributed/transport.hpp"

namespace tenfuse::distributed {

enum class Collective : uint8_t { Barrier, AllReduce, Broadcast, AverageGradients, Leave };

/// This process's place. The first call joins the ranks.
Place place();

/// Runs `exchange` once every rank has come to the same `kind` of call, with the same `digest` of
/// its arguments. MPI would hang, or mix unrelated data, where they have not. With one rank it does
/// nothing.
void together(const char* op, Collective kind, int64_t digest,
              const std::function<void(Transport&)>& exchange);

}  // namespace tenfuse::distributed
