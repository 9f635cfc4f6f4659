#pragma once

#include "tenfuse/map_list_descriptor.hpp"

namespace tenfuse::cpu {

void map_list(const MapListDesc& desc);

}  // namespace tenfuse::cpu
