#pragma once

#include "backend/caching_allocator.hpp"
#include "tenfuse/backend.hpp"
#include "webgpu/indexing.hpp"

namespace tenfuse::webgpu {

/// One adapter. It must never be destroyed.
class WebGpuBackend : public Backend {
 public:
  /// Kernels keep within `adapter.hardware`, which may be less than the adapter has.
  WebGpuBackend(const Adapter& adapter, Device device);

  Buffer allocate(int64_t bytes) override;
  void upload(const void* source, Storage& target, int64_t byte_offset, int64_t bytes) override;
  void download(Storage& source, int64_t byte_offset, void* target, int64_t bytes) override;

  void map(const MapDesc& desc) override;
  void map_list(const MapListDesc& desc) override;
  void gemm(const GemmDesc& desc) override;
  void grouped_gemm(const GroupedGemmDesc& desc) override;
  void reduce(const ReduceDesc& desc) override;
  void argmax(const ArgmaxDesc& desc) override;
  void softmax(const SoftmaxDesc& desc) override;
  void softmax_backward(const SoftmaxBackwardDesc& desc) override;
  void index_select(const IndexSelectDesc& desc) override;
  void index_add(const IndexAddDesc& desc) override;
  void norm(const NormDesc& desc) override;
  void norm_backward(const NormBackwardDesc& desc) override;
  void scan(const ScanDesc& desc) override;
  void argsort(const ArgsortDesc& desc) override;

  bool supports(const AttentionDesc& desc) const override;
  void attention(const AttentionDesc& desc) override;
  void attention_backward(const AttentionBackwardDesc& desc) override;

  bool reads_blocks() const override { return true; }
  void dequantize(const BlocksDesc& desc) override;

  void synchronize() override;
  void empty_cache() override;
  std::unique_ptr<PreparedGemm> prepare_gemm(const GemmDesc& desc, bool constant_b) override;

  std::string description() const override { return describe(adapter_); }
  bool is_emulated() const override { return adapter_.hardware.kind == AdapterKind::Software; }
  std::string source(const Program& program) const override;
  double measure_peak_flops(DType dtype) override;

  Gpu& gpu() { return gpu_; }
  Runner& runner() { return runner_; }

 private:
  /// Null if there is no memory.
  Block* create_block(int64_t bytes);

  Adapter adapter_;
  Gpu gpu_;
  Queue queue_;
  Runner runner_;
  Indexer indexer_;
  // Last, because it must not be destroyed when another member fails to start.
  CachingAllocator allocator_;
};

}  // namespace tenfuse::webgpu
