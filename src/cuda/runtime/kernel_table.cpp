#include "cuda/runtime/kernel_table.hpp"

#include <tuple>

#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/hash.hpp"
#include "cuda/runtime/streams.hpp"
#include "platform/files.hpp"

namespace tenfuse::cuda {
namespace {

// Never null, and another in each thread for the handle that means the thread's own stream.
const void* identity_of(Stream stream) {
  static const char kLegacy = 0;
  thread_local char per_thread = 0;
  if (stream == nullptr) return &kLegacy;
  return reinterpret_cast<uintptr_t>(stream) == kStreamPerThread ? &per_thread : stream;
}

// The driver lets go once the graph, its executables and their launches are gone.
void hold_for(GraphHandle graph, const Function& function) {
  constexpr const char* kAction = "tying a kernel to a graph";
  const auto release = [](void* data) { delete static_cast<Function*>(data); };
  auto hold = std::make_unique<Function>(function);
  UserObject object = nullptr;
  check(driver().cuUserObjectCreate(&object, hold.get(), release, 1, kUserObjectNoDestructorSync),
        kAction);
  std::ignore = hold.release();
  check(driver().cuGraphRetainUserObject(graph, object, 1, kUserObjectMove), kAction);
}

}  // namespace

void Kernel::load(const KernelKey& key, KernelSource source, const Hardware& hardware) const {
  constexpr const char* kAction = "loading a kernel";
  const std::string image = cached_cubin(platform::cache_directory(), source.text,
                                         hardware.architecture(), key.contracts);
  const RelaxedCapture relaxed;
  Module module = nullptr;
  FunctionHandle function = nullptr;
  int static_bytes = 0;
  check(driver().cuModuleLoadData(&module, image.data()), kAction);
  module_.push_back(module);
  check(driver().cuModuleGetFunction(&function, module, std::string(key.entry).c_str()), kAction);
  check(driver().cuFuncGetAttribute(&static_bytes, FunctionAttribute::StaticSharedBytes, function),
        kAction);
  check(
      driver().cuFuncSetAttribute(function, FunctionAttribute::MaxDynamicSharedBytes,
                                  static_cast<int>(hardware.shared_bytes_per_block) - static_bytes),
      kAction);
  programs_ = std::move(source.programs);
  handle_ = function;
}

size_t KernelTable::KeyHash::operator()(const KernelKey& key) const {
  uint64_t hash = hash_bytes(key.entry);
  for (const int64_t word : key.variant) hash = hash * 0x9e3779b97f4a7c15 + word;
  return hash;
}

Function KernelTable::find_or_load(const KernelKey& key, const Hardware& hardware,
                                   const std::function<KernelSource()>& make_source) {
  std::unique_lock table_lock(mutex_);
  Function kernel = kernels_.find(key);
  if (kernel == nullptr) kernel = kernels_.add(key, std::make_shared<const Kernel>(retired_));
  table_lock.unlock();
  if (kernel->handle() != nullptr) return kernel;

  const std::lock_guard lock(kernel->loading_);
  if (kernel->handle() == nullptr) kernel->load(key, make_source(), hardware);
  return kernel;
}

void KernelTable::hold_for_launch(const Function& function) {
  if (GraphHandle graph = graph_being_captured()) return hold_for(graph, function);
  const void* stream = identity_of(current_stream());
  const void* holder = function->holder_;
  if (holder == stream) return;
  // Only a first launch may wait, so that a steady loop never does.
  if (holder == nullptr) release_unused();
  const std::lock_guard lock(mutex_);
  held_by_streams_[stream].insert(function);
  function->holder_ = stream;
}

// Only the stream just launched on can be waited for: another may have been destroyed, or be in a
// capture.
void KernelTable::release_unused() {
  std::unordered_set<Function> launched;
  std::list<Module> retired;
  {
    const std::lock_guard lock(mutex_);
    const auto held = held_by_streams_.find(identity_of(current_stream()));
    if (held != held_by_streams_.end() && held->second.size() >= period_) {
      launched = std::move(held_by_streams_.extract(held).mapped());
    }
    // A launch that still saw its stream here was made before the wait below.
    for (const Function& kernel : launched) kernel->holder_ = this;
    retired.swap(retired_);
  }
  const RelaxedCapture relaxed;
  if (!launched.empty()) check(driver().cuStreamSynchronize(current_stream()), "running kernels");
  for (Module module : retired) check(driver().cuModuleUnload(module), "unloading a kernel");
}

}  // namespace tenfuse::cuda
