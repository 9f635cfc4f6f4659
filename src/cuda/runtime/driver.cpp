#include "cuda/runtime/driver.hpp"

#include <pthread.h>

#include <atomic>
#include <string>

#include "core/fail.hpp"
#include "platform/shared_library.hpp"

namespace tenfuse::cuda {
namespace {

static_assert(sizeof(LaunchAttribute) == 72 && sizeof(LaunchConfig) == 56);
static_assert(sizeof(TensorMap) == 128);

constinit std::atomic<bool> forked = false;

platform::SharedLibrary open_library() {
  std::string error;
  if (auto library =
          platform::SharedLibrary::open(platform::library_file_name("cuda", "1"), &error)) {
    return *library;
  }
  fail<BackendUnavailable>("cuda", "found no NVIDIA driver (", error,
                           "); on a machine with an NVIDIA GPU, install driver 525 or later");
}

std::string describe(const Driver& api, Status status) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (api.cuGetErrorName(status, &name) != Status::Success ||
      api.cuGetErrorString(status, &text) != Status::Success) {
    return concat("error ", static_cast<int>(status));
  }
  return concat(text, " (", name, ")");
}

Driver start_driver() {
  // Named, since g++ 12 destroys a nested aggregate twice if a later member's initializer throws.
  const platform::EntryPoints entry_points{open_library(), "cuda", "the NVIDIA driver",
                                           "; install driver 525 or later"};
  Driver api{entry_points};
  if (const Status status = api.cuInit(0); status != Status::Success) {
    fail<BackendUnavailable>("cuda", "the NVIDIA driver did not start: ", describe(api, status));
  }
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return api;
}

}  // namespace

bool is_forked_child() { return forked.load(std::memory_order_relaxed); }

const Driver& driver() {
  if (is_forked_child()) {
    fail<BackendUnavailable>("cuda", "a forked child cannot use the GPU once its parent has; ",
                             "start the process afresh (in Python, by the \"spawn\" method)");
  }
  static const Driver& api = *new Driver(start_driver());
  return api;
}

int driver_version() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "asking for the driver's version");
  return version;
}

void fail_with(Status status, const char* action) {
  const std::string reason = describe(driver(), status);
  if (status == Status::OutOfMemory) fail<OutOfMemory>("cuda", action, " failed: ", reason);
  fail<BackendUnavailable>("cuda", action, " failed: ", reason);
}

}  // namespace tenfuse::cuda
