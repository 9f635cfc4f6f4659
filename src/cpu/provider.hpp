#pragma once

#include "backend/provider.hpp"

namespace tenfuse::cpu {

Provider provider();

}  // namespace tenfuse::cpu
