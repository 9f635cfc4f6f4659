// What `tenfuse.distributed` calls.

#include "tenfuse/distributed.hpp"

#include "training.hpp"

namespace tenfuse::python {

void bind_distributed(nb::module_& module) {
  using namespace distributed;
  define(module, "_mpi_is_available", &is_available);
  define(module, "_get_rank", &get_rank);
  define(module, "_get_local_rank", &get_local_rank);
  define(module, "_get_world_size", &get_world_size);
  define(module, "_barrier", &barrier);
  define(module, "_all_reduce", &all_reduce);
  define(module, "_broadcast", &broadcast);
  define(module, "_average_gradients", &average_gradients);
}

}  // namespace tenfuse::python
