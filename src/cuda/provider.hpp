#pragma once

#include "backend/provider.hpp"

namespace tenfuse::cuda {

Provider provider();

}  // namespace tenfuse::cuda
