#include <utility>

#include "core/fail.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse {
namespace {

thread_local const ExecutionContext* current = nullptr;

}  // namespace

ScopedContext::ScopedContext(ExecutionContext context)
    : context_(std::move(context)), previous_(std::exchange(current, &context_)) {}

ScopedContext::~ScopedContext() { current = previous_; }

const ExecutionContext& current_context() {
  static const auto* const standard = new ExecutionContext;
  return current != nullptr ? *current : *standard;
}

std::shared_ptr<Storage> allocate_storage(Device device, int64_t bytes) {
  if (bytes < 0) fail<InvalidArgument>("allocate", bytes, " bytes is negative");
  Backend& backend = backend_for(device);
  if (bytes == 0) return std::make_shared<Storage>(device, nullptr, 0);
  const auto& allocate = current_context().allocate;
  Buffer buffer = allocate ? allocate(device, bytes) : backend.allocate(bytes);
  if (buffer == nullptr) fail<OutOfMemory>("allocate", device, " has no ", bytes, " bytes free");
  return std::make_shared<Storage>(device, std::move(buffer), bytes);
}

}  // namespace tenfuse
