#include "ranks.hpp"

#include <zlib.h>

#include "arguments.hpp"
#include "tenfuse/distributed.hpp"

namespace tenfuse::cli {
namespace {

int64_t joined_as = 0;

}  // namespace

int64_t join_ranks() {
  joined_as = distributed::get_rank();
  return distributed::get_world_size();
}

bool speaks_for_the_job() { return joined_as == 0; }

Device open_own_device(const std::string& text) {
  const Device first = open_device(text);
  // WebGPU's adapters may be one GPU under several drivers, or none.
  if (first.type() != DeviceType::Cuda || text.find(':') != std::string::npos) return first;
  if (distributed::get_local_rank() == 0) return first;
  std::vector<Device> gpus = registered_devices();
  std::erase_if(gpus, [](Device device) { return device.type() != DeviceType::Cuda; });
  return gpus[distributed::get_local_rank() % gpus.size()];
}

void check_ranks_agree(const std::string& facts) {
  const auto checksum =
      static_cast<int64_t>(crc32_z(0, reinterpret_cast<const Bytef*>(facts.data()), facts.size()));
  const Tensor largest = asarray({checksum, -checksum});
  distributed::all_reduce(largest, ReduceOp::Max);
  if (sum(largest).item<int64_t>() != 0) {
    throw InvalidArgument("the ranks have different options, data or checkpoints");
  }
}

}  // namespace tenfuse::cli
