#pragma once

#include <functional>
#include <string>

#include "tenfuse/program.hpp"

namespace tenfuse {

using Namer = std::function<std::string(int index)>;

/// A line for each value that is used twice, and then one for each output.
std::string format_program(const Program& program, const Namer& operand_name,
                           const Namer& output_name, const std::string& indent = "");

}  // namespace tenfuse
