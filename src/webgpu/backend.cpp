#include "webgpu/backend.hpp"

#include <algorithm>
#include <chrono>

#include "backend/blocks.hpp"
#include "backend/live_sizes.hpp"
#include "core/fail.hpp"
#include "webgpu/attention/attention.hpp"
#include "webgpu/codegen.hpp"
#include "webgpu/gemm.hpp"
#include "webgpu/map.hpp"
#include "webgpu/map_list.hpp"
#include "webgpu/rows.hpp"
#include "webgpu/scan.hpp"
#include "webgpu/sort.hpp"

namespace tenfuse::webgpu {
namespace {

Block new_block(const Gpu& gpu, int64_t bytes) {
  return {gpu.create_buffer(
      bytes, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst)};
}

Block& block_of(const Storage& storage) { return *static_cast<Block*>(storage.handle()); }

class SelectedGemm final : public PreparedGemm {
 public:
  SelectedGemm(Runner& runner, const GemmDesc& desc)
      : runner_(runner),
        problem_(problem_of(desc, runner.hardware())),
        kernel_(select_gemm(problem_, runner.hardware())) {}

  KernelChoice choice() const override { return explain(kernel_, problem_); }
  void run(const GemmDesc& desc) const override { gemm(runner_, desc, kernel_); }

 private:
  Runner& runner_;
  GemmProblem problem_;
  GemmKernel kernel_;
};

}  // namespace

WebGpuBackend::WebGpuBackend(const Adapter& adapter, Device device)
    : adapter_(adapter),
      gpu_(adapter, to_string(device)),
      queue_(gpu_, adapter.hardware),
      runner_(device, adapter.hardware, gpu_, queue_),
      indexer_(runner_, queue_, device,
               std::make_shared<Block>(
                   new_block(gpu_, CachingAllocator::size_class(Indexer::kRecordBytes)))),
      allocator_({.device = gpu_.name(),
                  .allocate = [this](int64_t bytes) { return create_block(bytes); },
                  // WebGPU keeps a buffer until the kernels that use it have run.
                  .release = [](void* block, int64_t) { delete static_cast<Block*>(block); },
                  .largest_block = adapter.hardware.buffer_bytes}) {}

Block* WebGpuBackend::create_block(int64_t bytes) {
  for (int attempt = 0; attempt < 2; ++attempt) {
    try {
      return new Block(new_block(gpu_, bytes));
    } catch (const OutOfMemory&) {
      // Released buffers come back only when the queue has drained.
      queue_.synchronize();
    }
  }
  return nullptr;
}

Buffer WebGpuBackend::allocate(int64_t bytes) {
  gpu_.check();
  if (bytes > adapter_.hardware.buffer_bytes) {
    fail<OutOfMemory>(gpu_.name(), "a tensor of ", bytes, " bytes is past this adapter's limit of ",
                      adapter_.hardware.buffer_bytes, " for one buffer; split it");
  }
  return allocator_.allocate(bytes);
}

void WebGpuBackend::upload(const void* source, Storage& target, int64_t byte_offset,
                           int64_t bytes) {
  if (bytes == 0) return;
  queue_.upload(static_cast<const std::byte*>(source), block_of(target), byte_offset, bytes,
                byte_offset + bytes == target.bytes());
}

void WebGpuBackend::download(Storage& source, int64_t byte_offset, void* target, int64_t bytes) {
  if (bytes > 0) {
    queue_.download(block_of(source), byte_offset, static_cast<std::byte*>(target), bytes);
  }
  indexer_.check();
}

void WebGpuBackend::map(const MapDesc& desc) { webgpu::map(runner_, desc); }
void WebGpuBackend::map_list(const MapListDesc& desc) { webgpu::map_list(runner_, desc); }
void WebGpuBackend::gemm(const GemmDesc& desc) {
  const auto run = [&](const GemmDesc& part) { SelectedGemm(runner_, part).run(part); };
  if (has_live_sizes(desc)) return run_live_part(*this, desc, run);
  run(desc);
}
void WebGpuBackend::grouped_gemm(const GroupedGemmDesc& desc) {
  webgpu::grouped_gemm(*this, runner_, desc);
}
void WebGpuBackend::reduce(const ReduceDesc& desc) { webgpu::reduce(runner_, desc); }
void WebGpuBackend::argmax(const ArgmaxDesc& desc) { webgpu::argmax(runner_, desc); }
void WebGpuBackend::softmax(const SoftmaxDesc& desc) { webgpu::softmax(runner_, desc); }
void WebGpuBackend::softmax_backward(const SoftmaxBackwardDesc& desc) {
  webgpu::softmax_backward(runner_, desc);
}
void WebGpuBackend::index_select(const IndexSelectDesc& desc) { indexer_.select(desc); }
void WebGpuBackend::index_add(const IndexAddDesc& desc) { indexer_.add(desc); }
void WebGpuBackend::norm(const NormDesc& desc) { webgpu::norm(runner_, desc); }
void WebGpuBackend::norm_backward(const NormBackwardDesc& desc) {
  webgpu::norm_backward(runner_, desc);
}
void WebGpuBackend::scan(const ScanDesc& desc) { webgpu::scan(runner_, desc); }
void WebGpuBackend::argsort(const ArgsortDesc& desc) { webgpu::argsort(runner_, desc); }

bool WebGpuBackend::supports(const AttentionDesc& desc) const { return webgpu::supports(desc); }
void WebGpuBackend::attention(const AttentionDesc& desc) {
  webgpu::attention(runner_, indexer_, desc);
}
void WebGpuBackend::attention_backward(const AttentionBackwardDesc& desc) {
  webgpu::attention_backward(runner_, indexer_, desc);
}

void WebGpuBackend::dequantize(const BlocksDesc& desc) { dequantize_by_map(desc); }

void WebGpuBackend::synchronize() {
  queue_.synchronize();
  indexer_.check();
}

void WebGpuBackend::empty_cache() {
  queue_.synchronize();
  allocator_.empty_cache();
}

std::unique_ptr<PreparedGemm> WebGpuBackend::prepare_gemm(const GemmDesc& desc, bool) {
  require_supported(desc.a.dtype);
  return std::make_unique<SelectedGemm>(runner_, desc);
}

std::string WebGpuBackend::source(const Program& program) const { return evaluate_source(program); }

double WebGpuBackend::measure_peak_flops(DType dtype) {
  require_supported(dtype);
  if (!is_floating(dtype)) {
    fail<DTypeMismatch>("measure_peak_flops", "got ", dtype, "; WebGPU measures floating dtypes");
  }
  constexpr double kFlopsPerRound = 2 * 256;
  const int64_t rounds = is_emulated() ? 256 : 1024;
  const int64_t threads = 8 * adapter_.hardware.busy_threads();
  const Scratch sink = runner_.scratch(DType::Float32, {threads});
  const auto describe = [&](const Box& box) {
    Launch launch{.files = {"peak.wgsl", "per_place.wgsl"},
                  .arguments = {{"rounds", rounds}},
                  .operands = {{"sink", slice(sink.view, box), Role::Write}},
                  .grid = box.shape};
    launch.one_thread_per_place();
    return launch;
  };
  double best = 0;
  for (int attempt = 0; attempt < 5; ++attempt) {
    queue_.synchronize();
    const auto start = std::chrono::steady_clock::now();
    runner_.run(sink.view.shape, {}, describe);
    queue_.synchronize();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, kFlopsPerRound * static_cast<double>(rounds * threads) / time.count());
  }
  return best;
}

}  // namespace tenfuse::webgpu
