#pragma once

#include <dlpack/dlpack.h>

#include <optional>

#include "tenfuse/dtype.hpp"

namespace tenfuse::python {

/// Nothing if tenfuse has no such dtype.
std::optional<DType> dtype_of(DLDataType type);

}  // namespace tenfuse::python
