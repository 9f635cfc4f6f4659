#pragma once

#include "common/fault.cuh"
#include "common/grid.cuh"
#include "common/pack.cuh"
#include "common/teams.cuh"

__forceinline__ int64 load_index(const Indices& indices, int64 outer, int64 position, int64 inner) {
  const char* address = element_of(indices.view, outer, position, inner);
  return indices.is_int64 ? load_pack<int64>(address)[0] : load_pack<int>(address)[0];
}

// Whether `index` is in range. If not, the host finds out when it next waits for the device.
__forceinline__ bool check_index(const Indices& indices, int64 index) {
  if (uint64(index) < indices.extent) return true;
  report_index(*indices.fault, indices.op, index, indices.extent);
  return false;
}
