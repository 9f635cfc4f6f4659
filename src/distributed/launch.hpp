#pragma once

#include "distributed/transport.hpp"

namespace tenfuse::distributed {

/// Joins the other ranks; null for a process that no launcher has given any. It never takes one of
/// several for the only one, but throws BackendUnavailable.
Transport* connect();

}  // namespace tenfuse::distributed
