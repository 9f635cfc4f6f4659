#include "distributed/launch.hpp"

#include <filesystem>

#include "core/fail.hpp"
#include "platform/environment.hpp"
#include "platform/shared_library.hpp"
#include "tenfuse/distributed.hpp"

namespace tenfuse::distributed {
namespace {

using platform::environment_variable;
using Connect = Transport* (*)();

constexpr const char* kOp = "distributed";

/// Null if there is none; `error` then says why.
Connect find_plugin(std::string& error) {
  const std::string name = platform::library_file_name("tenfuse_mpi");
  error = "tenfuse was built without MPI; install libopenmpi-dev, and build it again";
  for (const std::string& directory : platform::library_directories()) {
    const std::filesystem::path path = std::filesystem::path(directory) / name;
    if (std::error_code ignored; !std::filesystem::exists(path, ignored)) continue;
    const auto library = platform::SharedLibrary::open(path, &error);
    void* symbol = library ? library->symbol(kConnectSymbol) : nullptr;
    if (symbol != nullptr) return reinterpret_cast<Connect>(symbol);
    error = library ? concat(path.string(), " is from another version of tenfuse")
                    : concat(error, "; install the MPI that tenfuse was built with");
  }
  return nullptr;
}

/// The number of ranks, where Open MPI's, MPICH's or Slurm's launcher says it.
std::optional<std::string> announced_size() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"}) {
    if (auto size = environment_variable(name)) return size;
  }
  return std::nullopt;
}

/// The number of tasks that srun has started, if several. SLURM_NTASKS would not do: it is also set
/// for a batch script, which runs once. A shell from `srun --pty` is the one task that stays.
std::optional<std::string> srun_tasks() {
  const bool is_shell =
      environment_variable("SLURM_PTY_PORT") && environment_variable("SLURM_PROCID") == "0";
  const std::optional<std::string> tasks = environment_variable("SLURM_STEP_NUM_TASKS");
  return is_shell || tasks == "1" ? std::nullopt : tasks;
}

[[noreturn]] void refuse_srun(const std::string& tasks) {
  fail<BackendUnavailable>(kOp, "srun has started ", tasks,
                           " tasks, but with no PMI that lets MPI join them; use mpirun, or srun "
                           "with the --mpi=pmix or --mpi=pmi2 that your MPI needs. For tasks that "
                           "are meant to run apart, unset SLURM_STEP_NUM_TASKS");
}

}  // namespace

bool is_available() {
  std::string error;
  return find_plugin(error) != nullptr;
}

Transport* connect() {
  const std::optional<std::string> size = announced_size();
  // An mpirun within a job inherits the variables of the srun that has started it.
  const std::optional<std::string> tasks = size ? std::nullopt : srun_tasks();
  if (size ? *size == "1" : !environment_variable("PMIX_RANK")) {
    if (environment_variable("TORCHELASTIC_RUN_ID") &&
        environment_variable("WORLD_SIZE").value_or("1") != "1") {
      fail<BackendUnavailable>(kOp,
                               "torchrun has started this process, and its ranks are not MPI's; "
                               "use mpirun, or torch.distributed with tenfuse.torch");
    }
    if (tasks) refuse_srun(*tasks);
    return nullptr;
  }
  std::string error;
  const Connect plugin = find_plugin(error);
  if (plugin == nullptr) {
    fail<BackendUnavailable>(kOp, "this process is one of ", size.value_or("several"),
                             " ranks, but ", error);
  }
  Transport* transport = plugin();
  if (size && *size != std::to_string(transport->place().world_size)) {
    fail<BackendUnavailable>(kOp, "the launcher has started ", *size, " ranks, but MPI sees ",
                             transport->place().world_size,
                             "; use the mpirun of the MPI that tenfuse was built with");
  }
  if (tasks && transport->place().world_size == 1) refuse_srun(*tasks);
  return transport;
}

}  // namespace tenfuse::distributed
