#pragma once

#include <cstddef>
#include <deque>
#include <mutex>
#include <span>
#include <vector>

#include "webgpu/pipeline.hpp"

namespace tenfuse::webgpu {

/// What a Storage's handle points to. Its size is a multiple of 256.
struct Block {
  OwnedBuffer buffer;
  /// The last batch with a kernel that uses it. Guarded by the queue.
  uint64_t batch = 0;
};

struct Binding {
  Block* block = nullptr;
  int64_t offset = 0;
  int64_t bytes = 0;
};

struct Dispatch {
  const Pipeline& pipeline;
  std::span<const Binding> bindings;
  std::span<const uint32_t> arguments;
  int64_t workgroups;
  /// Roughly, the elements of memory that could be moved in the kernel's time.
  int64_t work;
};

/// Runs kernels and copies in the order given, from any thread. Kernels are gathered into batches,
/// because a submission costs as much as a dozen of them.
class Queue {
 public:
  Queue(Gpu& gpu, const Hardware& hardware);

  void dispatch(const Dispatch& dispatch);
  /// Waits only if the range starts or ends within a word; but with `may_pad`, the bytes up to the
  /// next word are overwritten instead.
  void upload(const std::byte* source, Block& target, int64_t offset, int64_t bytes, bool may_pad);
  void download(const Block& source, int64_t offset, std::byte* target, int64_t bytes);
  void synchronize();
  /// How many kernels it has been given.
  int64_t dispatches();

 private:
  std::unique_lock<std::mutex> lock();
  WGPUCommandEncoder encoder();
  WGPUComputePassEncoder pass();
  void end_pass();
  void submit();
  void wait_until_in_flight(size_t count);
  void write(const std::byte* source, const Block& target, int64_t offset, int64_t bytes);
  void write_within_word(const std::byte* source, const Block& target, int64_t offset,
                         int64_t bytes);
  /// `bytes` is at most one transfer's worth.
  void read(const Block& source, int64_t offset, std::byte* target, int64_t bytes);

  Gpu& gpu_;
  WGPUQueue queue_;
  size_t most_in_flight_;
  OwnedBuffer argument_buffer_;
  OwnedBuffer readback_buffer_;

  std::mutex mutex_;
  Owned<WGPUCommandEncoder, &Api::CommandEncoderRelease> encoder_;
  Owned<WGPUComputePassEncoder, &Api::ComputePassEncoderRelease> pass_;
  std::vector<uint32_t> arguments_;
  std::vector<WGPUBindGroupEntry> entries_;
  uint64_t batch_ = 1;
  int64_t dispatches_ = 0;
  int64_t batch_dispatches_ = 0;
  int64_t batch_work_ = 0;
  std::deque<WGPUSubmissionIndex> in_flight_;
};

}  // namespace tenfuse::webgpu
