// Stands in front of the Vulkan loader, and on request reports a lost device as a driver does after
// a reset of the GPU.

#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <string_view>

namespace {

using Function = void*;
using Lookup = Function (*)(void* owner, const char* name);

constexpr int kDeviceLost = -4;

std::atomic<bool> submits_fail = false;
std::atomic<bool> waits_fail = false;
std::atomic<bool> is_lost = false;

int (*real_submit)(void*, uint32_t, const void*, uint64_t) = nullptr;
int (*real_wait)(void*, const void*, uint64_t) = nullptr;
int (*real_read)(void*, uint64_t, uint64_t*) = nullptr;

int submit(void* queue, uint32_t count, const void* batches, uint64_t fence) {
  if (submits_fail) is_lost = true;
  return submits_fail ? kDeviceLost : real_submit(queue, count, batches, fence);
}

// The work really ends first, as a lost device's has.
int wait(void* device, const void* semaphores, uint64_t timeout) {
  const int status = real_wait(device, semaphores, timeout);
  if (waits_fail) is_lost = true;
  return waits_fail ? kDeviceLost : status;
}

int read(void* device, uint64_t semaphore, uint64_t* value) {
  return is_lost ? kDeviceLost : real_read(device, semaphore, value);
}

template <class Signature>
Function replaced(Function found, Signature*& real, Signature* replacement) {
  real = reinterpret_cast<Signature*>(found);
  return reinterpret_cast<Function>(replacement);
}

}  // namespace

#pragma GCC visibility push(default)

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" Function vkGetInstanceProcAddr(void* instance, const char* name) {
  static const auto real_lookup = reinterpret_cast<Lookup>(
      dlsym(dlopen(TENFUSE_VULKAN_LOADER, RTLD_NOW), "vkGetInstanceProcAddr"));
  const Function found = real_lookup(instance, name);
  if (found == nullptr) return found;
  const std::string_view text = name;
  if (text == "vkQueueSubmit") return replaced(found, real_submit, submit);
  if (text.starts_with("vkWaitSemaphores")) return replaced(found, real_wait, wait);
  if (text.starts_with("vkGetSemaphoreCounterValue")) return replaced(found, real_read, read);
  return found;
}

extern "C" void report_loss(bool in_submits, bool in_waits) {
  submits_fail = in_submits;
  waits_fail = in_waits;
  is_lost = false;
}

#pragma GCC visibility pop
