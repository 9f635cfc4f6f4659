#pragma once

#include <vector>

#include "tenfuse/program.hpp"

namespace tenfuse {

/// `program` with other outputs. It keeps all its instructions, and so reads the same operands.
Program with_outputs(const Program& program, std::vector<ProgramOutput> outputs);

}  // namespace tenfuse
