#include <cstring>

#include "backend/caching_allocator.hpp"
#include "backend/groups.hpp"
#include "backend/live_sizes.hpp"
#include "core/fail.hpp"
#include "cpu/gemm/gemm.hpp"
#include "cpu/hardware.hpp"
#include "cpu/map_list.hpp"
#include "cpu/operations.hpp"
#include "cpu/provider.hpp"
#include "platform/memory.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  Buffer allocate(int64_t bytes) override { return allocator_.allocate(bytes); }
  void empty_cache() override { allocator_.empty_cache(); }

  void upload(const void* source, Storage& target, int64_t byte_offset, int64_t bytes) override {
    std::memmove(static_cast<std::byte*>(target.handle()) + byte_offset, source, bytes);
  }
  void download(Storage& source, int64_t byte_offset, void* target, int64_t bytes) override {
    std::memmove(target, static_cast<const std::byte*>(source.handle()) + byte_offset, bytes);
  }

  void map(const MapDesc& desc) override { cpu::map(desc); }
  void map_list(const MapListDesc& desc) override { cpu::map_list(desc); }
  void gemm(const GemmDesc& desc) override {
    if (has_live_sizes(desc))
      return run_live_part(*this, desc, [](const GemmDesc& live) { cpu::gemm(live); });
    cpu::gemm(desc);
  }
  void grouped_gemm(const GroupedGemmDesc& desc) override { run_each_group(*this, desc); }
  void reduce(const ReduceDesc& desc) override { cpu::reduce(desc); }
  void argmax(const ArgmaxDesc& desc) override { cpu::argmax(desc); }
  void softmax(const SoftmaxDesc& desc) override { cpu::softmax(desc); }
  void softmax_backward(const SoftmaxBackwardDesc& desc) override { cpu::softmax_backward(desc); }
  void scan(const ScanDesc& desc) override { cpu::scan(desc); }
  void argsort(const ArgsortDesc& desc) override { cpu::argsort(desc); }
  void norm(const NormDesc& desc) override { cpu::norm(desc); }
  void norm_backward(const NormBackwardDesc& desc) override { cpu::norm_backward(desc); }
  void index_select(const IndexSelectDesc& desc) override { cpu::index_select(desc); }
  void index_add(const IndexAddDesc& desc) override { cpu::index_add(desc); }

  bool supports(const AttentionDesc& desc) const override { return cpu::supports(desc); }
  void attention(const AttentionDesc& desc) override { cpu::attention(desc); }
  void attention_backward(const AttentionBackwardDesc& desc) override {
    cpu::attention_backward(desc);
  }

  bool has_implicit_gemm() const override { return true; }
  void implicit_gemm(const ImplicitGemmDesc& desc) override { cpu::implicit_gemm(desc); }
  bool has_direct_conv(DType dtype, const Shape& filters) const override {
    return cpu::has_direct_conv(dtype, filters);
  }
  void direct_conv(const DirectConvDesc& desc) override { cpu::direct_conv(desc); }
  void direct_conv_wgrad(const DirectConvWgradDesc& desc) override { cpu::direct_conv_wgrad(desc); }

  bool reads_blocks() const override { return true; }
  void dequantize(const BlocksDesc& desc) override { cpu::dequantize(desc); }
  void quantize(const BlocksDesc& desc) override { cpu::quantize(desc); }
  bool has_batch_invariance() const override { return true; }

  std::unique_ptr<PreparedGemm> prepare_gemm(const GemmDesc& desc, bool constant_b) override {
    return cpu::prepare_gemm(desc, constant_b);
  }
  double measure_peak_flops(DType dtype) override { return cpu::measure_peak_flops(dtype); }

  std::string description() const override {
    const int threads = get_num_threads();
    return concat(platform::processor_name(), ", ", name(hardware().isa), ", ", threads,
                  threads == 1 ? " thread" : " threads");
  }
  std::string source(const Program& program) const override {
    return concat("// Interpreted a block at a time, in ", name(hardware().isa), " loops.\n",
                  program);
  }

 private:
  CachingAllocator allocator_{
      {.device = "cpu", .allocate = platform::allocate_pages, .release = platform::release_pages}};
};

std::shared_ptr<Backend> start(int /*index*/) {
  // A bad environment variable is reported now, rather than by the first kernel that is large.
  hardware();
  get_num_threads();
  return std::make_shared<CpuBackend>();
}

}  // namespace

Provider provider() {
  return {.type = DeviceType::Cpu, .device_count = [] { return 1; }, .start = start};
}

}  // namespace tenfuse::cpu
