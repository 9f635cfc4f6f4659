#pragma once

#include "common/arguments.cuh"

// Tells the host, when it next waits for the device, that `index` is outside [0, extent).
__forceinline__ void report_index(tenfuse::cuda::arguments::IndexFault& fault, const char* op,
                                  long long index, long long extent) {
  fault.index = index;
  fault.extent = extent;
  __threadfence_system();
  fault.op = op;
}
