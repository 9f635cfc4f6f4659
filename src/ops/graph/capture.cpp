#include "tenfuse/capture.hpp"

#include <map>
#include <set>
#include <utility>

#include "backend/caching_allocator.hpp"
#include "backend/dispatch.hpp"
#include "backend/host_capture.hpp"
#include "core/counters.hpp"
#include "core/fail.hpp"
#include "ops/core/replay.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse {
namespace {

/// The memory of a captured step's own tensors. Blocks are reused within the step, but go back to
/// the backend only with the pool, since every replay writes them.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  explicit Pool(Device device)
      : allocator_({.device = to_string(device),
                    .allocate =
                        [this, device](int64_t bytes) {
                          const Buffer block = backend_for(device).allocate(bytes);
                          return blocks_.emplace(block.get(), block).first->first;
                        },
                    .release = [](void* /*block*/, int64_t /*bytes*/) {}}) {}

  Buffer allocate(int64_t bytes) {
    struct Lease {
      std::shared_ptr<Pool> pool;
      Buffer block;
    };
    const auto lease =
        std::make_shared<Lease>(Lease{shared_from_this(), allocator_.allocate(bytes)});
    return {lease, lease->block.get()};
  }

  bool owns(const Storage& storage) const {
    return storage.blocks() != nullptr ? owns(*storage.blocks()->storage)
                                       : blocks_.contains(storage.handle());
  }

 private:
  std::map<void*, Buffer> blocks_;
  CachingAllocator allocator_;
};

/// Everything that a replay needs.
struct Recording {
  Device device;
  std::shared_ptr<Pool> pool = std::make_shared<Pool>(device);
  /// Memory from before the capture.
  std::set<std::shared_ptr<Storage>> read{};
  std::set<std::shared_ptr<Storage>> written{};
  std::vector<std::function<void()>> refills{};
  std::function<void()> kernels{};
  int64_t launches = 0;

  void replay() const {
    for (const std::function<void()>& refill : refills) refill();
    kernels();
    for (const std::shared_ptr<Storage>& storage : written) storage->mark_written();
  }
};

thread_local Recording* active = nullptr;

void record_into(Recording& recording, const std::function<void()>& step) {
  struct Activation {
    explicit Activation(Recording& recording) { active = &recording; }
    ~Activation() { active = nullptr; }
  } const activation(recording);
  const ViewObserver observer([&](const View& view, Access access) {
    if (view.storage->device() != recording.device) {
      fail<InvalidArgument>("capture", "the step runs a kernel on ", view.storage->device(),
                            ", which a graph on ", recording.device, " cannot replay");
    }
    if (recording.pool->owns(*view.storage)) return;
    (access == Access::Write ? recording.written : recording.read)
        .insert(view.storage->shared_from_this());
  });
  const auto allocate = [&](Device device, int64_t bytes) {
    return device == recording.device ? recording.pool->allocate(bytes)
                                      : backend_for(device).allocate(bytes);
  };
  ExecutionContext pooled = current_context();
  pooled.allocate = allocate;
  const ScopedContext context(std::move(pooled));
  const int64_t before = counters.launches;
  step();
  recording.launches = counters.launches - before;
}

std::vector<std::byte> packed(const std::vector<Scalar>& numbers, DType dtype, int64_t count) {
  std::vector<std::byte> bytes(count * itemsize(dtype));
  for (int64_t i = 0; i < count; ++i) numbers.at(i).store(&bytes[i * itemsize(dtype)], dtype);
  return bytes;
}

void fill(const Tensor& target, const std::vector<Scalar>& numbers) {
  const std::vector<std::byte> bytes = packed(numbers, target.dtype(), target.size());
  backend_for(target.device()).upload(bytes.data(), *target.storage(), 0, std::ssize(bytes));
}

Tensor new_step_values(Device device, DType dtype, int64_t count,
                       std::function<std::vector<Scalar>()> next) {
  const int64_t bytes = count * itemsize(dtype);
  // Not from the pool, where an earlier kernel of the step could overwrite it.
  Tensor values =
      active != nullptr
          ? Tensor(std::make_shared<Storage>(device, backend_for(device).allocate(bytes), bytes),
                   dtype, {count}, {1})
          : empty({count}, {.dtype = dtype, .device = device});
  on_each_run([values, next = std::move(next)] { fill(values, next()); });
  return values;
}

}  // namespace

bool is_capturing() { return active != nullptr; }

void on_each_run(std::function<void()> work) {
  if (active != nullptr) {
    active->refills.push_back(std::move(work));
  } else {
    work();
  }
}

Tensor step_values(Device device, DType dtype, int64_t count,
                   std::function<std::vector<Scalar>()> next) {
  return repeatable([&] { return new_step_values(device, dtype, count, std::move(next)); });
}

bool is_captured_by_host(Device device) {
  if (active != nullptr || current_context().stream == nullptr) return false;
  auto* backend = dynamic_cast<HostCapture*>(&backend_for(device));
  return backend != nullptr && backend->is_capturing();
}

GraphVariable::GraphVariable(Device device, DType dtype, const std::vector<Scalar>& numbers)
    : device_(device), dtype_(dtype), count_(std::ssize(numbers)) {
  const std::vector<std::byte> bytes = packed(numbers, dtype, count_);
  memory_ = dynamic_cast<HostCapture&>(backend_for(device))
                .allocate_for_graph(bytes.data(), std::ssize(bytes));
}

Tensor GraphVariable::tensor() const {
  Buffer memory = memory_.lock();
  if (memory == nullptr) return {};
  return {std::make_shared<Storage>(device_, std::move(memory), count_ * itemsize(dtype_),
                                    Storage::Kind::Borrowed),
          dtype_,
          {count_},
          {1}};
}

bool GraphVariable::assign(const std::vector<Scalar>& numbers) const {
  const Tensor target = tensor();
  if (target.defined()) fill(target, numbers);
  return target.defined();
}

void Graph::replay() const {
  if (replay_ == nullptr)
    fail<InvalidArgument>("replay", "the graph is empty; get one from capture");
  if (active != nullptr)
    fail<InvalidArgument>("replay", "a graph cannot be replayed inside a capture");
  replay_();
}

Graph capture(const std::function<void()>& step, Device device) {
  if (step == nullptr) fail<InvalidArgument>("capture", "the step is empty");
  if (active != nullptr) fail<InvalidArgument>("capture", "captures cannot be nested");
  const auto recording = std::make_shared<Recording>(Recording{device});
  Graph graph;
  bool started = false;
  try {
    recording->kernels = backend_for(device).record([&] {
      started = true;
      record_into(*recording, step);
    });
  } catch (const NotImplemented&) {
    if (started) throw;
    step();
    graph.replay_ = step;
    return graph;
  }
  recording->replay();
  graph.replay_ = [recording] {
    recording->replay();
    counters.launches += recording->launches;
  };
  return graph;
}

}  // namespace tenfuse
