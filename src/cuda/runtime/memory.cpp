#include "cuda/runtime/memory.hpp"

#include <utility>

#include "cuda/runtime/streams.hpp"

namespace tenfuse::cuda {
namespace {

void* allocate_block(const Context& context, int64_t bytes) {
  if (bytes > context.hardware().memory_bytes) return nullptr;
  const Context::Current current(context);
  const RelaxedCapture relaxed;
  void* block = nullptr;
  const Status status = driver().cuMemAlloc(&block, bytes);
  if (status == Status::OutOfMemory) return nullptr;
  check(status, "allocating memory");
  return block;
}

// The driver waits for the kernels that may still be using the block.
void release_block(const Context& context, void* block) noexcept {
  try {
    const Context::Current current(context);
    const RelaxedCapture relaxed;
    driver().cuMemFree(block);
  } catch (const std::exception&) {
    // The driver has shut down, or this is a forked child: the block is not ours to free.
  }
}

// Memory that the driver does not know has type 0. The call for one attribute would fail on it.
bool is_page_locked(const void* address) {
  PointerAttribute attribute = PointerAttribute::MemoryType;
  unsigned type = 0;
  void* value = &type;
  check(driver().cuPointerGetAttributes(1, &attribute, &value, address), "asking about memory");
  return type != 0;
}

}  // namespace

DeviceMemory::DeviceMemory(const Context& context)
    : allocator_({
          .device = to_string(context.device()),
          .allocate = [&context](int64_t bytes) { return allocate_block(context, bytes); },
          .release = [&context](void* block, int64_t) { release_block(context, block); },
      }) {}

Buffer DeviceMemory::allocate(int64_t bytes) {
  drop_expired_holds();
  const Stream stream = stream_outside_recording();
  Buffer buffer = allocator_.allocate(bytes, stream);
  // In a recording of our own, the caller keeps the memory alive.
  if (stream == current_stream()) {
    if (GraphHandle graph = graph_being_captured()) hold_for(graph, buffer);
  }
  return buffer;
}

// The copy runs on a stream of its own, which is not being captured. A cached block would not do:
// earlier kernels may still be using that.
Buffer DeviceMemory::allocate_for_graph(const Context& context, const void* source, int64_t bytes) {
  void* block = allocate_block(context, bytes);
  if (block == nullptr) fail_with(Status::OutOfMemory, "allocating memory");
  Buffer buffer(block, [&context](void* done) { release_block(context, done); });
  hold_for(graph_being_captured(), buffer);

  const RelaxedCapture relaxed;
  Stream stream = nullptr;
  check(driver().cuStreamCreate(&stream, kStreamNonBlocking), "making a stream");
  Status status = driver().cuMemcpyHtoDAsync(block, source, bytes, stream);
  if (status == Status::Success) status = driver().cuStreamSynchronize(stream);
  driver().cuStreamDestroy(stream);
  check(status, "copying to the device");
  return buffer;
}

void DeviceMemory::empty_cache() {
  drop_expired_holds();
  allocator_.empty_cache();
}

void DeviceMemory::hold_for(GraphHandle graph, const Buffer& buffer) {
  // The driver's thread runs this, and must not call the driver, as freeing a block might.
  const auto expire = [](void* data) {
    auto* hold = static_cast<Hold*>(data);
    while (!hold->memory->expired_.compare_exchange_weak(hold->next, hold)) {
    }
  };
  constexpr const char* kAction = "tying memory to a graph";
  std::unique_ptr<Hold> hold(new Hold{this, buffer});
  UserObject object = nullptr;
  check(driver().cuUserObjectCreate(&object, hold.get(), expire, 1, kUserObjectNoDestructorSync),
        kAction);
  std::ignore = hold.release();
  check(driver().cuGraphRetainUserObject(graph, object, 1, kUserObjectMove), kAction);
}

void DeviceMemory::drop_expired_holds() {
  if (expired_.load(std::memory_order_relaxed) == nullptr) return;
  for (Hold* hold = expired_.exchange(nullptr); hold != nullptr;) {
    delete std::exchange(hold, hold->next);
  }
}

void copy_to_device(const void* source, void* target, int64_t bytes) {
  check_not_capturing("copy to cuda");
  const RelaxedCapture relaxed;
  check(driver().cuMemcpyHtoDAsync(target, source, bytes, current_stream()),
        "copying to the device");
  // Ordinary memory has been staged by now.
  if (is_page_locked(source)) wait_for_stream();
}

void copy_to_host(const void* source, void* target, int64_t bytes) {
  check_not_capturing("copy from cuda");
  const RelaxedCapture relaxed;
  check(driver().cuMemcpyDtoHAsync(target, source, bytes, current_stream()),
        "copying from the device");
  wait_for_stream();
}

void wait_for_stream() {
  check_not_capturing("synchronize");
  const RelaxedCapture relaxed;
  check(driver().cuStreamSynchronize(current_stream()), "waiting for the device");
}

}  // namespace tenfuse::cuda
