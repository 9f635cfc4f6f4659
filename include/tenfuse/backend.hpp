#pragma once

#include <functional>
#include <memory>
#include <string>

#include "tenfuse/descriptors.hpp"

namespace tenfuse {

// In map_list_descriptor.hpp.
struct MapListDesc;
// In grouped_gemm_descriptor.hpp.
struct GroupedGemmDesc;
// In norm_gradients_descriptor.hpp.
struct NormGradientsDesc;
// In attention_descriptors.hpp.
struct AttentionDesc;
struct AttentionBackwardDesc;
// In conv_descriptors.hpp.
struct ImplicitGemmDesc;
struct DirectConvDesc;
struct DirectConvWgradDesc;
// In decoding_descriptors.hpp.
struct GemmPairDesc;
struct RotateAndCacheDesc;

/// A GEMM kernel that has been chosen for one problem.
class TENFUSE_API PreparedGemm {
 public:
  virtual ~PreparedGemm() = default;
  virtual KernelChoice choice() const = 0;
  /// `gemm` is the prepared problem but for its memory and its scalars. Every view is at least as
  /// aligned as its prepared one.
  virtual void run(const GemmDesc& gemm) const = 0;
};

/// One device. Only the first three methods are required. A kernel method that throws
/// NotImplemented, as each does by default, must have written nothing: the ops layer then takes a
/// round trip through the CPU, and counts it in `stats().cpu_fallbacks`.
///
/// Methods are called from any thread, and work in order on the calling thread's current stream
/// (see `ExecutionContext`). Scratch memory comes from `allocate_storage`.
class TENFUSE_API Backend {
 public:
  virtual ~Backend() = default;

  /// `bytes` is positive. Throws OutOfMemory.
  virtual Buffer allocate(int64_t bytes) = 0;
  /// `source` may be reused when this returns.
  virtual void upload(const void* source, Storage& target, int64_t byte_offset, int64_t bytes) = 0;
  /// Waits for the data.
  virtual void download(Storage& source, int64_t byte_offset, void* target, int64_t bytes) = 0;

  virtual void map(const MapDesc& desc);
  /// Many maps in a few kernels. If this throws NotImplemented, each is given to `map`.
  virtual void map_list(const MapListDesc& desc);
  virtual void gemm(const GemmDesc& desc);
  virtual void grouped_gemm(const GroupedGemmDesc& desc);
  virtual void reduce(const ReduceDesc& desc);
  virtual void argmax(const ArgmaxDesc& desc);
  virtual void softmax(const SoftmaxDesc& desc);
  virtual void softmax_backward(const SoftmaxBackwardDesc& desc);
  virtual void index_select(const IndexSelectDesc& desc);
  virtual void index_add(const IndexAddDesc& desc);
  virtual void norm(const NormDesc& desc);
  virtual void norm_backward(const NormBackwardDesc& desc);
  virtual void scan(const ScanDesc& desc);
  virtual void argsort(const ArgsortDesc& desc);

  /// Whether the next one takes `desc`, whose outputs have no storage yet. If not, the ops layer
  /// uses `norm_backward` and maps.
  virtual bool has_norm_gradients(const NormGradientsDesc& /*desc*/) const { return false; }
  virtual void norm_gradients(const NormGradientsDesc& desc);

  /// Whether the next two take `desc`, judging by the dtype and the widths of its query and value
  /// alone. If not, the ops layer composes attention from the kernels above.
  virtual bool supports(const AttentionDesc& /*desc*/) const { return false; }
  virtual void attention(const AttentionDesc& desc);
  virtual void attention_backward(const AttentionBackwardDesc& desc);

  /// Whether it has the next. If not, the ops layer writes the patches out, a tile at a time.
  virtual bool has_implicit_gemm() const { return false; }
  virtual void implicit_gemm(const ImplicitGemmDesc& desc);

  /// Whether the next two take such filters. If not, the ops layer convolves by GEMMs or maps.
  virtual bool has_direct_conv(DType /*dtype*/, const Shape& /*filters*/) const { return false; }
  virtual void direct_conv(const DirectConvDesc& desc);
  virtual void direct_conv_wgrad(const DirectConvWgradDesc& desc);

  /// Whether it has the next, and a GEMM's `b` may be a view of a storage that stands for
  /// blocks. If not, such a `b` is dequantized by a map, for the call.
  virtual bool reads_blocks() const { return false; }
  virtual void dequantize(const BlocksDesc& desc);
  /// Only the CPU is asked. Throws InvalidArgument for a value that the format cannot hold.
  virtual void quantize(const BlocksDesc& desc);

  /// Whether the next one takes `desc`. If not, `gemm` takes the two in turn.
  virtual bool has_gemm_pair(const GemmPairDesc& /*desc*/) const { return false; }
  virtual void gemm_pair(const GemmPairDesc& desc);

  /// Whether it has the next. If not, the ops layer uses maps and indexing.
  virtual bool has_rotate_and_cache() const { return false; }
  virtual void rotate_and_cache(const RotateAndCacheDesc& desc);

  /// Whether its kernels heed `get_batch_invariant`.
  virtual bool has_batch_invariance() const { return false; }

  /// Waits for the current stream.
  virtual void synchronize() {}
  /// Makes later work on stream `consumer` wait for what `producer` has been given so far.
  virtual void order_streams(void* /*producer*/, void* /*consumer*/) {}
  /// Gives the memory that the allocator has cached back to the system.
  virtual void empty_cache() {}

  /// Chooses the kernel once. The views' memory is not read, unless `constant_b` promises that
  /// every run has this `b`, which may then be packed.
  virtual std::unique_ptr<PreparedGemm> prepare_gemm(const GemmDesc& desc, bool constant_b);
  /// Records the kernels that `work` launches on this thread, without running them, and returns a
  /// function that runs them on the current stream. The caller keeps their memory alive. Throws
  /// NotImplemented before calling `work` if the device cannot record.
  virtual std::function<void()> record(const std::function<void()>& work);

  /// The hardware and the code path, in a line.
  virtual std::string description() const { return "registered backend"; }
  /// Whether this is a GPU's driver emulated on the CPU, which is never chosen automatically.
  virtual bool is_emulated() const { return false; }
  /// The code that the backend generates for `program`.
  virtual std::string source(const Program& program) const;
  /// Multiply-add operations (two flops each) on `dtype` in a loop that touches no memory, in flops
  /// per second: the limit for a GEMM.
  virtual double measure_peak_flops(DType dtype);
};

/// Makes `backend` serve `device`, in place of any earlier one, which is kept alive for its
/// tensors' sake.
TENFUSE_API void register_backend(Device device, std::shared_ptr<Backend> backend);
/// Starts a GPU backend on first use. Throws BackendUnavailable with the reason.
TENFUSE_API Backend& backend_for(Device device);

/// What a host framework supplies to the calls that a thread makes.
struct ExecutionContext {
  /// A CUstream; null is the default stream.
  void* stream = nullptr;
  /// Used in place of `Backend::allocate`, if set.
  std::function<Buffer(Device, int64_t bytes)> allocate{};
  /// Allows TF32, whatever `set_allow_tf32` says.
  bool allow_tf32 = false;
  /// Used in place of the CPU backend's own threads, if set: calls `work(data)` once on each of the
  /// host's threads, and waits. Two pools would take the cores from one another as they spin.
  void (*run_on_threads)(void (*work)(void* data), void* data) = nullptr;
};

/// Sets this thread's context until it goes out of scope.
class TENFUSE_API ScopedContext {
 public:
  explicit ScopedContext(ExecutionContext context);
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
  ~ScopedContext();

 private:
  ExecutionContext context_;
  const ExecutionContext* previous_;
};

TENFUSE_API const ExecutionContext& current_context();
/// Memory from the current context's allocator. It may be freed as soon as the kernels that use it
/// have been launched on the current stream.
TENFUSE_API std::shared_ptr<Storage> allocate_storage(Device device, int64_t bytes);

}  // namespace tenfuse
