#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "tenfuse/io.hpp"

namespace tenfuse::fuzz {

/// The path of `name` in a folder that lasts as long as the process.
std::string scratch_path(const std::string& name);

/// Writes the input to the file `name`, and calls `read` on its path. Aborts unless that returns
/// valid tensors, asks for too much memory, or throws a FormatError that names the file.
void check_reader(const std::string& name, const uint8_t* data, size_t size,
                  const std::function<TensorMap(const std::string&)>& read);

/// `load`, with the options chosen by the input's size.
void check_load(const std::string& name, const uint8_t* data, size_t size);

}  // namespace tenfuse::fuzz
