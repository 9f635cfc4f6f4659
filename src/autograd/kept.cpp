#include "autograd/kept.hpp"

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "core/fork_safe_mutex.hpp"
#include "core/layout.hpp"

namespace tenfuse::autograd {
namespace {

class Kept;

struct Registry {
  using KeptTensors = std::multimap<const Storage*, std::weak_ptr<Kept>>;
  using Exposures = std::multimap<const Storage*, Snapshot>;

  ForkSafeMutex mutex;
  KeptTensors kept;
  Exposures exposures;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

// No tensor is released under the registry's lock, since its owner's deleter may do anything.
class Kept final : public Deferred, public std::enable_shared_from_this<Kept> {
 public:
  explicit Kept(const Tensor& tensor)
      : tensor_(tensor.detach()), version_(tensor.storage()->version()) {}
  Kept(const Kept&) = delete;
  Kept& operator=(const Kept&) = delete;
  ~Kept() override {
    if (!place_) return;
    const std::lock_guard lock(registry().mutex);
    registry().kept.erase(*place_);
  }

  Tensor get() override {
    const std::lock_guard lock(registry().mutex);
    return tensor_;
  }

  /// Returns how to copy the tensor if its memory is exposed already, else null.
  Snapshot enlist() {
    const Storage* storage = tensor_.storage().get();
    const std::lock_guard lock(registry().mutex);
    place_ = registry().kept.emplace(storage, weak_from_this());
    const auto exposure = registry().exposures.find(storage);
    return exposure != registry().exposures.end() ? exposure->second : nullptr;
  }

  void move_to(Snapshot snapshot) {
    const Tensor original = get();
    // One that has been overwritten stays, for backward to refuse.
    if (original.storage()->version() != version_) return;
    const Tensor copy = snapshot(original);
    const std::lock_guard lock(registry().mutex);
    if (!place_) return;
    registry().kept.erase(*place_);
    place_.reset();
    tensor_ = copy;
  }

 private:
  Tensor tensor_;
  uint64_t version_;
  std::optional<Registry::KeptTensors::iterator> place_;
};

std::vector<std::weak_ptr<Kept>> kept_on(const Storage& storage) {
  std::vector<std::weak_ptr<Kept>> found;
  const std::lock_guard lock(registry().mutex);
  const auto [first, last] = registry().kept.equal_range(&storage);
  for (auto entry = first; entry != last; ++entry) found.push_back(entry->second);
  return found;
}

class Exposure {
 public:
  Exposure(const Storage& storage, Snapshot snapshot) {
    const std::lock_guard lock(registry().mutex);
    place_ = registry().exposures.emplace(&storage, snapshot);
  }
  Exposure(const Exposure&) = delete;
  Exposure& operator=(const Exposure&) = delete;
  ~Exposure() {
    const std::lock_guard lock(registry().mutex);
    registry().exposures.erase(place_);
  }

 private:
  Registry::Exposures::iterator place_;
};

}  // namespace

std::shared_ptr<Deferred> keep(const Tensor& tensor) {
  auto kept = std::make_shared<Kept>(tensor);
  if (tensor.device().is_cpu() || !tensor.requires_grad()) {
    if (const Snapshot snapshot = kept->enlist()) kept->move_to(snapshot);
  }
  return kept;
}

int64_t count_kept(const Tensor& x) { return std::ssize(kept_on(*x.storage())); }

void snapshot_kept(const Tensor& x, Snapshot snapshot) {
  for (const std::weak_ptr<Kept>& entry : kept_on(*x.storage())) {
    const std::shared_ptr<Kept> kept = entry.lock();
    if (kept != nullptr && may_overlap(kept->get(), x)) kept->move_to(snapshot);
  }
}

std::shared_ptr<void> expose(const Storage& storage, Snapshot snapshot) {
  return std::make_shared<Exposure>(storage, snapshot);
}

}  // namespace tenfuse::autograd
