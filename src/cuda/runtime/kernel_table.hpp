#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "core/bounded_cache.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/hardware.hpp"
#include "tenfuse/program.hpp"

namespace tenfuse::cuda {

/// Tells one kernel from all others in this process, without making its source.
struct KernelKey {
  /// The name of its `extern "C" __global__` function: a literal.
  std::string_view entry;
  /// Whatever else the source depends on: `Program::id`, dtypes, tile sizes.
  std::array<int64_t, 12> variant{};
  /// See `compile`. Which products the compiler contracts depends on the code around a program, and
  /// on which of its inputs are the same in every row, so batch invariance forbids it there.
  bool contracts = true;

  bool operator==(const KernelKey&) const = default;
};

struct KernelSource {
  // NOLINTNEXTLINE(google-explicit-constructor): most sources are a text alone.
  KernelSource(std::string code, std::vector<Program> named = {})
      : text(std::move(code)), programs(std::move(named)) {}

  std::string text;
  /// Those that the key names. The kernel holds them, so that they keep their ids while it is
  /// loaded.
  std::vector<Program> programs;
};

class Kernel;
/// A kernel, which stays loaded while this is held.
using Function = std::shared_ptr<const Kernel>;

/// One GPU's loaded kernels. It unloads those that nobody holds or has lately asked for.
///
/// The driver does not promise that a launch or a graph keeps its module, and waiting for the whole
/// GPU would invalidate another thread's capture. So a graph holds the kernels in it, and a stream
/// those that were launched on it since it was last waited for here.
///
/// It is never destroyed, and relies on the device's context being current.
class KernelTable {
 public:
  /// A kernel outlives at least `period` newer ones.
  explicit KernelTable(size_t period) : period_(period), kernels_(period) {}

  Function find_or_load(const KernelKey& key, const Hardware& hardware,
                        const std::function<KernelSource()>& make_source);

  /// Call it after each launch on the current stream.
  void hold_for_launch(const Function& function);

 private:
  struct KeyHash {
    size_t operator()(const KernelKey& key) const;
  };

  void release_unused();

  size_t period_;
  std::mutex mutex_;
  /// The modules of kernels that the cache has dropped.
  std::list<Module> retired_;
  BoundedCache<Kernel, KernelKey, KeyHash> kernels_;
  std::unordered_map<const void*, std::unordered_set<Function>> held_by_streams_;
};

class Kernel {
 public:
  explicit Kernel(std::list<Module>& retired) : retired_(&retired) {}
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  /// Only the table lets go last, under its lock.
  ~Kernel() { retired_->splice(retired_->end(), module_); }

  FunctionHandle handle() const { return handle_; }

 private:
  friend class KernelTable;

  void load(const KernelKey& key, KernelSource source, const Hardware& hardware) const;

  std::list<Module>* retired_;
  mutable std::mutex loading_;
  /// A list, so that retiring it allocates nothing.
  mutable std::list<Module> module_;
  mutable std::vector<Program> programs_;
  mutable std::atomic<FunctionHandle> handle_ = nullptr;
  /// A stream that is known to hold it, which saves its launches the lock; else the table. Null
  /// until its first launch outside a capture.
  mutable std::atomic<const void*> holder_ = nullptr;
};

}  // namespace tenfuse::cuda
