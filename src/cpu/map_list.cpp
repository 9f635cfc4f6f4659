#include "cpu/map_list.hpp"

#include <vector>

#include "cpu/compiled_program.hpp"
#include "cpu/operations.hpp"
#include "cpu/thread_pool.hpp"

namespace tenfuse::cpu {

void map_list(const MapListDesc& desc) {
  const double per_element = compiled(desc.maps[0].program).cycles;
  std::vector<const MapDesc*> small;
  double small_cycles = 0;
  for (const MapDesc& each : desc.maps) {
    const double cycles = per_element * static_cast<double>(each.shape.numel());
    if (cycles >= kCyclesPerShare) {
      map(each);
    } else {
      small.push_back(&each);
      small_cycles += cycles;
    }
  }
  // One that is too small to be shared out is itself a task.
  const int64_t tasks = std::ssize(small);
  parallel_for(tasks, workers_for(small_cycles, tasks),
               [&](int64_t task, int /*worker*/) { map(*small[task]); });
}

}  // namespace tenfuse::cpu
