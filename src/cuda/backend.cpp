#include "backend/host_capture.hpp"
#include "core/fail.hpp"
#include "cuda/attention/launch.hpp"
#include "cuda/attention/rotate_and_cache.hpp"
#include "cuda/conv/direct.hpp"
#include "cuda/gemm/blocks.hpp"
#include "cuda/gemm/gemm.hpp"
#include "cuda/gemm/operand_copy.hpp"
#include "cuda/provider.hpp"
#include "cuda/rows/indexing.hpp"
#include "cuda/rows/map.hpp"
#include "cuda/rows/map_list.hpp"
#include "cuda/rows/norm_gradients.hpp"
#include "cuda/rows/reduce.hpp"
#include "cuda/rows/rows.hpp"
#include "cuda/rows/scan.hpp"
#include "cuda/rows/sort.hpp"
#include "cuda/runtime/codegen.hpp"
#include "cuda/runtime/compiler.hpp"
#include "cuda/runtime/memory.hpp"
#include "cuda/runtime/streams.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cuda {
namespace {

class CudaBackend final : public Backend, public HostCapture {
 public:
  explicit CudaBackend(int index) : context_(index), faults_(context_), memory_(context_) {}

  Buffer allocate(int64_t bytes) override {
    const Context::Scope scope(context_);
    return memory_.allocate(bytes);
  }

  void upload(const void* source, Storage& target, int64_t byte_offset, int64_t bytes) override {
    const Context::Scope scope(context_);
    copy_to_device(source, static_cast<std::byte*>(target.handle()) + byte_offset, bytes);
  }

  void download(Storage& source, int64_t byte_offset, void* target, int64_t bytes) override {
    const Context::Scope scope(context_);
    copy_to_host(static_cast<std::byte*>(source.handle()) + byte_offset, target, bytes);
    faults_.raise_pending();
  }

  void map(const MapDesc& desc) override { run(launch_map, desc); }
  void map_list(const MapListDesc& desc) override { run(launch_map_list, desc); }
  void gemm(const GemmDesc& desc) override { run(launch_gemm, desc); }
  void grouped_gemm(const GroupedGemmDesc& desc) override { run(launch_grouped_gemm, desc); }
  void reduce(const ReduceDesc& desc) override { run(launch_reduce, desc); }
  void argmax(const ArgmaxDesc& desc) override { run(launch_argmax, desc); }
  void softmax(const SoftmaxDesc& desc) override {
    SoftmaxDesc aligned = desc;
    const auto copy = desc.input.shape[2] == 1 ? align_rows(aligned.input) : nullptr;
    run(launch_softmax, aligned);
  }
  void softmax_backward(const SoftmaxBackwardDesc& desc) override {
    run(launch_softmax_backward, desc);
  }
  void index_select(const IndexSelectDesc& desc) override {
    run(launch_index_select, faults_, desc);
  }
  void index_add(const IndexAddDesc& desc) override { run(launch_index_add, faults_, desc); }
  void norm(const NormDesc& desc) override {
    NormDesc aligned = desc;
    const auto copy = align_rows(aligned.input);
    run(launch_norm, aligned);
  }
  void norm_backward(const NormBackwardDesc& desc) override { run(launch_norm_backward, desc); }
  void scan(const ScanDesc& desc) override { run(launch_scan, desc); }
  void argsort(const ArgsortDesc& desc) override { run(launch_argsort, desc); }

  bool has_norm_gradients(const NormGradientsDesc& desc) const override {
    return supports_norm_gradients(desc);
  }
  void norm_gradients(const NormGradientsDesc& desc) override { run(launch_norm_gradients, desc); }

  bool supports(const AttentionDesc& desc) const override {
    return supports_attention(desc.query.dtype, desc.query.shape[-1], desc.value.shape[-1]);
  }
  void attention(const AttentionDesc& desc) override { run(launch_attention, faults_, desc); }
  void attention_backward(const AttentionBackwardDesc& desc) override {
    run(launch_attention_backward, faults_, desc);
  }

  bool has_implicit_gemm() const override { return true; }
  void implicit_gemm(const ImplicitGemmDesc& desc) override { run(launch_implicit_gemm, desc); }
  bool has_direct_conv(DType /*dtype*/, const Shape& filters) const override {
    return suits_direct_conv(filters);
  }
  void direct_conv(const DirectConvDesc& desc) override { run(launch_direct_conv, desc); }
  void direct_conv_wgrad(const DirectConvWgradDesc& desc) override {
    run(launch_direct_conv_wgrad, desc);
  }

  bool reads_blocks() const override { return true; }
  void dequantize(const BlocksDesc& desc) override { run(launch_dequantize, desc); }

  bool has_gemm_pair(const GemmPairDesc& desc) const override {
    const Context::Scope scope(context_);
    return takes_gemm_pair(context_, desc);
  }
  void gemm_pair(const GemmPairDesc& desc) override { run(launch_gemm_pair, desc); }

  bool has_rotate_and_cache() const override { return true; }
  void rotate_and_cache(const RotateAndCacheDesc& desc) override {
    run(launch_rotate_and_cache, faults_, desc);
  }

  bool has_batch_invariance() const override { return true; }

  void synchronize() override {
    const Context::Scope scope(context_);
    wait_for_stream();
    faults_.raise_pending();
  }

  void order_streams(void* producer, void* consumer) override {
    const Context::Scope scope(context_);
    cuda::order_streams(producer, consumer);
  }

  void empty_cache() override { memory_.empty_cache(); }

  std::unique_ptr<PreparedGemm> prepare_gemm(const GemmDesc& desc, bool /*constant_b*/) override {
    return cuda::prepare_gemm(context_, desc);
  }

  std::function<void()> record(const std::function<void()>& work) override {
    return run(cuda::record, work);
  }

  bool is_capturing() override {
    const Context::Scope scope(context_);
    return graph_being_captured() != nullptr;
  }

  Buffer allocate_for_graph(const void* source, int64_t bytes) override {
    const Context::Scope scope(context_);
    return memory_.allocate_for_graph(context_, source, bytes);
  }

  std::string description() const override {
    const Hardware& hardware = context_.hardware();
    return concat(hardware.name, ", ", hardware.architecture(), ", ", hardware.multiprocessors,
                  " SMs, ", hardware.memory_bytes >> 30, " GiB, ", compiler_name());
  }

  std::string source(const Program& program) const override { return program_source(program); }

  double measure_peak_flops(DType dtype) override { return run(cuda::measure_peak_flops, dtype); }

 private:
  /// Calls `function(context_, arguments...)` with the context current.
  template <class Callable, class... Arguments>
  std::invoke_result_t<Callable&, Context&, const Arguments&...> run(
      Callable& function, const Arguments&... arguments) {
    const Context::Scope scope(context_);
    return function(context_, arguments...);
  }

  /// A row that is read in packs is summed in another order. So for batch invariance, rows that
  /// only their strides keep from that are copied. They are the first two axes.
  std::shared_ptr<Storage> align_rows(View& view) {
    if (!get_batch_invariant()) return nullptr;
    const int64_t bytes = itemsize(view.dtype);
    const int64_t pitch = view.shape[0] == 1 ? 0 : view.strides[0] * bytes;
    if (view.shape[1] * bytes % kPackBytes != 0 ||
        (view.strides[1] == 1 && common_alignment(view.data(), {pitch}) == kPackBytes)) {
      return nullptr;
    }
    const Context::Scope scope(context_);
    View rows{view.storage, view.byte_offset, view.dtype, view.shape.range(0, 2),
              view.strides.range(0, 2)};
    std::shared_ptr<Storage> copy = OperandCopier(context_, view.dtype).copy(rows, -1);
    view.storage = rows.storage;
    view.byte_offset = rows.byte_offset;
    std::ranges::copy(rows.strides, view.strides.begin());
    return copy;
  }

  mutable Context context_;
  IndexFaults faults_;
  DeviceMemory memory_;
};

int count_devices() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "counting the GPUs");
  if (count == 0) fail<BackendUnavailable>("cuda", "the NVIDIA driver sees no GPU");
  return count;
}

std::shared_ptr<Backend> start(int index) { return std::make_shared<CudaBackend>(index); }

}  // namespace

Provider provider() { return {DeviceType::Cuda, count_devices, start}; }

}  // namespace tenfuse::cuda
