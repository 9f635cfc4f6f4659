#include "webgpu/queue.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace tenfuse::webgpu {
namespace {

constexpr int64_t kBatchDispatches = 64;
// A batch with this much work starts at once, and the GPU need not wait for the rest.
constexpr int64_t kBatchWork = int64_t{1} << 25;
// The most that one dispatch's arguments take, with every tensor and scalar at the highest rank.
constexpr int64_t kArgumentBytes = 4096;
constexpr int64_t kArgumentAlignment = 256;
constexpr int64_t kTransferBytes = int64_t{8} << 20;
constexpr int64_t kMostWorkgroupsPerAxis = 65535;
constexpr int64_t kWord = 4;

void on_mapped(WGPUMapAsyncStatus status, WGPUStringView, void* mapped, void*) {
  *static_cast<bool*>(mapped) = status == WGPUMapAsyncStatus_Success;
}

}  // namespace

Queue::Queue(Gpu& gpu, const Hardware& hardware)
    : gpu_(gpu),
      queue_(api().DeviceGetQueue(gpu.handle())),
      // A software driver's threads crash if they are still compiling when the process exits.
      most_in_flight_(hardware.kind == AdapterKind::Software ? 0 : 8),
      argument_buffer_(gpu.create_buffer(kBatchDispatches * kArgumentBytes,
                                         WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst)),
      readback_buffer_(gpu.create_buffer(kTransferBytes + 2 * kWord,
                                         WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst)) {}

void Queue::dispatch(const Dispatch& dispatch) {
  const auto guard = lock();
  const auto bind = [&](WGPUBuffer buffer, uint64_t offset, uint64_t bytes) {
    entries_.push_back(
        {nullptr, static_cast<uint32_t>(entries_.size()), buffer, offset, bytes, nullptr, nullptr});
  };
  const int64_t argument_bytes = round_up(dispatch.arguments.size_bytes(), kArgumentAlignment);
  entries_.clear();
  bind(argument_buffer_.get(), arguments_.size() * kWord, argument_bytes);
  for (const Binding& binding : dispatch.bindings) {
    bind(binding.block->buffer.get(), binding.offset, binding.bytes);
    binding.block->batch = batch_;
  }
  const WGPUBindGroupDescriptor descriptor{
      nullptr, {}, dispatch.pipeline.layout.get(), entries_.size(), entries_.data()};
  const Owned<WGPUBindGroup, &Api::BindGroupRelease> group(
      api().DeviceCreateBindGroup(gpu_.handle(), &descriptor));
  gpu_.check();

  const int64_t rows = ceil_div(dispatch.workgroups, kMostWorkgroupsPerAxis);
  api().ComputePassEncoderSetPipeline(pass(), dispatch.pipeline.kernel.get());
  api().ComputePassEncoderSetBindGroup(pass(), 0, group.get(), 0, nullptr);
  api().ComputePassEncoderDispatchWorkgroups(pass(), ceil_div(dispatch.workgroups, rows), rows, 1);
  const size_t start = arguments_.size();
  arguments_.resize(start + argument_bytes / kWord);
  std::ranges::copy(dispatch.arguments, &arguments_[start]);

  ++dispatches_;
  batch_work_ += dispatch.work;
  if (++batch_dispatches_ == kBatchDispatches || batch_work_ >= kBatchWork) submit();
  gpu_.check();
}

void Queue::upload(const std::byte* source, Block& target, int64_t offset, int64_t bytes,
                   bool may_pad) {
  const auto guard = lock();
  // A write takes effect before the batch that is being gathered.
  if (target.batch == batch_) submit();
  while (bytes > 0) {
    int64_t count = std::min(bytes, kWord - offset % kWord);
    if (count == kWord) {
      count = std::min(bytes / kWord * kWord, kTransferBytes);
      write(source, target, offset, count);
    } else if (offset % kWord == 0 && may_pad) {
      std::array<std::byte, kWord> word{};
      std::memcpy(word.data(), source, count);
      write(word.data(), target, offset, kWord);
    } else {
      write_within_word(source, target, offset, count);
    }
    source += count;
    offset += count;
    bytes -= count;
  }
}

void Queue::download(const Block& source, int64_t offset, std::byte* target, int64_t bytes) {
  const auto guard = lock();
  for (int64_t done = 0; done < bytes; done += kTransferBytes) {
    read(source, offset + done, target + done, std::min(kTransferBytes, bytes - done));
  }
}

void Queue::synchronize() {
  const auto guard = lock();
  submit();
  wait_until_in_flight(0);
}

int64_t Queue::dispatches() {
  const auto guard = lock();
  return dispatches_;
}

std::unique_lock<std::mutex> Queue::lock() {
  // First, because a child of fork may have inherited the mutex locked.
  gpu_.check();
  return std::unique_lock(mutex_);
}

WGPUCommandEncoder Queue::encoder() {
  if (!encoder_) encoder_.reset(api().DeviceCreateCommandEncoder(gpu_.handle(), nullptr));
  return encoder_.get();
}

WGPUComputePassEncoder Queue::pass() {
  if (!pass_) pass_.reset(api().CommandEncoderBeginComputePass(encoder(), nullptr));
  return pass_.get();
}

void Queue::end_pass() {
  if (pass_) api().ComputePassEncoderEnd(pass_.get());
  pass_.reset();
}

void Queue::submit() {
  end_pass();
  const Owned<WGPUCommandBuffer, &Api::CommandBufferRelease> commands(
      api().CommandEncoderFinish(encoder(), nullptr));
  encoder_.reset();
  // This also shows whether the device is still there: submitting to a lost one aborts.
  arguments_.resize(std::max<size_t>(arguments_.size(), 1));
  api().QueueWriteBuffer(queue_, argument_buffer_.get(), 0, arguments_.data(),
                         arguments_.size() * kWord);
  arguments_.clear();
  ++batch_;
  batch_dispatches_ = batch_work_ = 0;
  try {
    gpu_.check();
  } catch (const Error& error) {
    // Kernels that were accepted will never run, so no later result can be trusted.
    gpu_.lose(error.what());
    gpu_.check();
  }
  in_flight_.push_back(gpu_.submit(queue_, commands.get()));
  wait_until_in_flight(most_in_flight_);
}

void Queue::wait_until_in_flight(size_t count) {
  if (in_flight_.size() <= count) return;
  const auto end = in_flight_.end() - static_cast<int64_t>(count);
  gpu_.wait(&*(end - 1));
  in_flight_.erase(in_flight_.begin(), end);
}

void Queue::write(const std::byte* source, const Block& target, int64_t offset, int64_t bytes) {
  api().QueueWriteBuffer(queue_, target.buffer.get(), offset, source, bytes);
  gpu_.check();
  // Staging memory is held until its batch has run, so a batch is kept to about one transfer.
  batch_work_ += std::max(bytes, int64_t{4096}) * (kBatchWork / kTransferBytes);
  if (batch_work_ >= kBatchWork) submit();
}

void Queue::write_within_word(const std::byte* source, const Block& target, int64_t offset,
                              int64_t bytes) {
  std::array<std::byte, kWord> word{};
  const int64_t start = offset / kWord * kWord;
  read(target, start, word.data(), kWord);
  std::memcpy(&word[offset - start], source, bytes);
  write(word.data(), target, start, kWord);
}

void Queue::read(const Block& source, int64_t offset, std::byte* target, int64_t bytes) {
  const int64_t start = offset / kWord * kWord;
  const int64_t copied = round_up(offset + bytes, kWord) - start;
  WGPUBuffer readback = readback_buffer_.get();
  end_pass();
  api().CommandEncoderCopyBufferToBuffer(encoder(), source.buffer.get(), start, readback, 0,
                                         copied);
  submit();

  bool mapped = false;
  api().BufferMapAsync(readback, WGPUMapMode_Read, 0, copied,
                       {nullptr, WGPUCallbackMode_AllowSpontaneous, on_mapped, &mapped, nullptr});
  gpu_.wait(nullptr);
  in_flight_.clear();
  if (!mapped) gpu_.lose("a result could not be read back");
  gpu_.check();
  const auto* data =
      static_cast<const std::byte*>(api().BufferGetConstMappedRange(readback, 0, copied));
  std::memcpy(target, data + (offset - start), bytes);
  api().BufferUnmap(readback);
}

}  // namespace tenfuse::webgpu
