#include "backend/dispatch.hpp"

#include <deque>
#include <utility>
#include <vector>

#include "backend/blocks.hpp"
#include "core/block_layout.hpp"
#include "core/counters.hpp"
#include "core/fail.hpp"
#include "core/layout.hpp"
#include "tenfuse/attention_descriptors.hpp"
#include "tenfuse/conv_descriptors.hpp"
#include "tenfuse/decoding_descriptors.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/grouped_gemm_descriptor.hpp"
#include "tenfuse/map_list_descriptor.hpp"
#include "tenfuse/norm_gradients_descriptor.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse {
namespace {

thread_local const ViewObserver::Callback* observer = nullptr;

/// Passes the views of a descriptor through a function, and owns the lists that result.
class ViewMapper {
 public:
  explicit ViewMapper(std::function<View(const View&, Access)> map) : map_(std::move(map)) {}

  void read(View& view) { map_if_present(view, Access::Read); }
  void write(View& view) { map_if_present(view, Access::Write); }
  void read(std::span<const View>& views) { map_list(views, Access::Read); }
  void write(std::span<const View>& views) { map_list(views, Access::Write); }

  template <class Written, class... Read>
  void operator()(Written& written, Read&... reads) {
    (read(reads), ...);
    write(written);
  }

 private:
  void map_if_present(View& view, Access access) {
    if (view.storage != nullptr) view = map_(view, access);
  }

  void map_list(std::span<const View>& views, Access access) {
    std::vector<View>& list = lists_.emplace_back();
    for (const View& view : views) map_if_present(list.emplace_back(view), access);
    views = list;
  }

  std::function<View(const View&, Access)> map_;
  std::deque<std::vector<View>> lists_;
};

// Each descriptor's views: what it writes, and then what it reads.
void map_views(MapDesc& desc, ViewMapper& map) { map(desc.outputs, desc.inputs); }
void map_views(GemmDesc& desc, ViewMapper& map) {
  map(desc.outputs, desc.a, desc.b, desc.inputs, desc.live_m, desc.live_k);
}
void map_views(GroupedGemmDesc& desc, ViewMapper& map) {
  map.read(desc.ends);
  map_views(desc.gemm, map);
}
void map_views(GemmPairDesc& desc, ViewMapper& map) {
  map_views(desc.first, map);
  map_views(desc.second, map);
}
void map_views(RotateAndCacheDesc& desc, ViewMapper& map) {
  map(desc.output, desc.query, desc.cos, desc.sin, desc.starts);
  map(desc.keys, desc.key);
  map(desc.values, desc.value);
}
void map_views(ReduceDesc& desc, ViewMapper& map) { map(desc.output, desc.input); }
void map_views(ArgmaxDesc& desc, ViewMapper& map) { map(desc.output, desc.input); }
void map_views(SoftmaxDesc& desc, ViewMapper& map) { map(desc.output, desc.input); }
void map_views(SoftmaxBackwardDesc& desc, ViewMapper& map) {
  map(desc.result, desc.grad, desc.output);
}
void map_views(IndexSelectDesc& desc, ViewMapper& map) {
  map(desc.output, desc.input, desc.indices);
}
void map_views(IndexAddDesc& desc, ViewMapper& map) { map(desc.target, desc.indices, desc.source); }
void map_views(NormDesc& desc, ViewMapper& map) {
  map(desc.output, desc.input, desc.weight, desc.bias);
  map.write(desc.statistics);
}
void map_views(NormBackwardDesc& desc, ViewMapper& map) {
  map(desc.result, desc.grad, desc.input, desc.weight, desc.statistics);
}
void map_views(NormGradientsDesc& desc, ViewMapper& map) {
  map_views(desc.backward, map);
  map(desc.d_weight, desc.addend);
  map.write(desc.d_bias);
}
void map_views(BlocksDesc& desc, ViewMapper& map) { map(desc.values, desc.blocks); }
void map_views(ScanDesc& desc, ViewMapper& map) { map(desc.output, desc.input); }
void map_views(ArgsortDesc& desc, ViewMapper& map) { map(desc.indices, desc.input); }
void map_views(ImplicitGemmDesc& desc, ViewMapper& map) {
  map(desc.gemm.outputs, desc.images, desc.patches_are_b ? desc.gemm.a : desc.gemm.b,
      desc.gemm.inputs);
}
void map_views(DirectConvDesc& desc, ViewMapper& map) {
  map(desc.outputs, desc.images, desc.filters, desc.inputs);
}
void map_views(DirectConvWgradDesc& desc, ViewMapper& map) {
  map(desc.d_filters, desc.images, desc.grad);
}

void map_operands(AttentionDesc& desc, ViewMapper& map) {
  for (View* view : {&desc.query, &desc.key, &desc.value, &desc.kv_start, &desc.kv_length,
                     &desc.q_offset, &desc.blocks, &desc.seen}) {
    map.read(*view);
  }
  for (auto* function : {&desc.score_mod, &desc.mask_mod, &desc.keep}) {
    if (*function) map.read((*function)->inputs);
  }
}
void map_views(AttentionDesc& desc, ViewMapper& map) {
  map_operands(desc, map);
  map.write(desc.output);
  map.write(desc.statistics);
}
void map_views(AttentionBackwardDesc& desc, ViewMapper& map) {
  map_operands(desc.forward, map);
  map(desc.d_query, desc.forward.output, desc.forward.statistics, desc.grad, desc.grad_lse);
  map.write(desc.d_key);
  map.write(desc.d_value);
}

template <class Desc>
void show_views(const Desc& desc) {
  if (observer == nullptr) return;
  ViewMapper show([](const View& view, Access access) {
    (*observer)(view, access);
    return view;
  });
  Desc copy = desc;
  map_views(copy, show);
}

template <class Desc>
void announce(const Desc& desc) {
  counters.launches.fetch_add(1, std::memory_order_relaxed);
  show_views(desc);
}

/// Runs the kernel on the CPU, on copies of the bytes that its views span. Outputs are copied in
/// too, since they may have gaps or be added to.
template <class Desc>
void round_trip(Backend& backend, void (Backend::*kernel)(const Desc&), Desc desc) {
  struct Copy {
    std::shared_ptr<Storage> host;
    Storage* origin;
    int64_t byte_offset;
    Access access;
  };
  std::vector<Copy> copies;
  const ScopedContext host_allocator({.stream = current_context().stream});
  ViewMapper to_host([&](View view, Access access) {
    if (view.storage->bytes() == 0) return view;
    const ByteRange range = byte_range(view.shape, view.strides, view.dtype);
    const Copy& copy =
        copies.emplace_back(Copy{allocate_storage(Device(), range.size()), view.storage,
                                 view.byte_offset + range.first, access});
    if (!range.empty()) {
      backend.download(*copy.origin, copy.byte_offset, copy.host->handle(), range.size());
    }
    view.storage = copy.host.get();
    view.byte_offset = -range.first;
    return view;
  });
  map_views(desc, to_host);
  (backend_for(Device()).*kernel)(desc);
  for (const Copy& copy : copies) {
    if (copy.access == Access::Write) {
      backend.upload(copy.host->handle(), *copy.origin, copy.byte_offset, copy.host->bytes());
    }
  }
  ++counters.cpu_fallbacks;
}

template <class Desc>
void run(void (Backend::*kernel)(const Desc&), const Desc& desc, const View& output) {
  const Device device = output.storage->device();
  Backend& backend = backend_for(device);
  announce(desc);
  try {
    (backend.*kernel)(desc);
  } catch (const NotImplemented&) {
    if (device.is_cpu()) throw;
    round_trip(backend, kernel, desc);
  }
}

/// For a kernel that sums along rows.
void check_invariance(const char* op, const View& output) {
  const Device device = output.storage->device();
  if (!get_batch_invariant() || backend_for(device).has_batch_invariance()) return;
  fail<NotImplemented>(op, device, " has no batch-invariant kernels; use the CPU or CUDA, or call ",
                       "set_batch_invariant(false)");
}

void check_whole_blocks(const View& b) {
  const int64_t size = layout_of(b.storage->blocks()->format).size;
  const int64_t along = b.strides[-2] == 1 && b.shape[-2] != 1 ? -2 : -1;
  bool is_whole = b.byte_offset % (size * itemsize(b.dtype)) == 0 && b.strides[along] == 1 &&
                  b.shape[along] % size == 0;
  for (int64_t axis = -b.shape.size(); axis < 0; ++axis) {
    if (axis != along && b.shape[axis] > 1)
      is_whole = is_whole && b.strides[axis] >= 0 && b.strides[axis] % size == 0;
  }
  if (is_whole || b.shape.numel() == 0) return;
  fail<InvalidArgument>("gemm", "this view of a quantized tensor cuts its blocks of ", size);
}

/// Whether `b` has blocks that its backend cannot read.
bool needs_dequantizing(const GemmDesc& desc) {
  check_invariance("gemm", desc.outputs[0]);
  if (!has_blocks(desc.b)) return false;
  check_whole_blocks(desc.b);
  return !backend_for(desc.b.storage->device()).reads_blocks();
}

}  // namespace

void dispatch(const MapDesc& desc) { run(&Backend::map, desc, desc.outputs[0]); }
void dispatch(const GemmDesc& desc) {
  const auto launch = [](const GemmDesc& gemm) { run(&Backend::gemm, gemm, gemm.outputs[0]); };
  if (needs_dequantizing(desc)) return run_dequantized_in_parts(desc, launch);
  launch(desc);
}
void dispatch(const GroupedGemmDesc& desc) {
  const auto launch = [&](const GemmDesc& gemm) {
    run(&Backend::grouped_gemm, {gemm, desc.axis, desc.ends}, gemm.outputs[0]);
  };
  if (needs_dequantizing(desc.gemm)) return run_dequantized(desc.gemm, launch);
  launch(desc.gemm);
}
void dispatch(const GemmPairDesc& desc) {
  Backend& backend = backend_for(desc.first.a.storage->device());
  if (needs_dequantizing(desc.first) || needs_dequantizing(desc.second) ||
      !backend.has_gemm_pair(desc)) {
    dispatch(desc.first);
    return dispatch(desc.second);
  }
  announce(desc);
  backend.gemm_pair(desc);
}
void dispatch(const RotateAndCacheDesc& desc) {
  announce(desc);
  backend_for(desc.output.storage->device()).rotate_and_cache(desc);
}
void dispatch_dequantize(const BlocksDesc& desc) {
  if (!backend_for(desc.blocks.storage->device()).reads_blocks()) return dequantize_by_map(desc);
  run(&Backend::dequantize, desc, desc.values);
}
void dispatch(const ReduceDesc& desc) {
  check_invariance(name(desc.op).data(), desc.output);
  run(&Backend::reduce, desc, desc.output);
}
void dispatch(const ArgmaxDesc& desc) { run(&Backend::argmax, desc, desc.output); }
void dispatch(const SoftmaxDesc& desc) {
  check_invariance("softmax", desc.output);
  run(&Backend::softmax, desc, desc.output);
}
void dispatch(const SoftmaxBackwardDesc& desc) {
  run(&Backend::softmax_backward, desc, desc.result);
}
void dispatch(const IndexSelectDesc& desc) { run(&Backend::index_select, desc, desc.output); }
void dispatch(const IndexAddDesc& desc) { run(&Backend::index_add, desc, desc.target); }
void dispatch(const NormDesc& desc) {
  check_invariance("norm", desc.output);
  run(&Backend::norm, desc, desc.output);
}
void dispatch(const NormBackwardDesc& desc) { run(&Backend::norm_backward, desc, desc.result); }
void dispatch(const NormGradientsDesc& desc) {
  run(&Backend::norm_gradients, desc, desc.backward.result);
}
void dispatch(const ScanDesc& desc) { run(&Backend::scan, desc, desc.output); }
void dispatch(const ArgsortDesc& desc) { run(&Backend::argsort, desc, desc.indices); }
void dispatch(const AttentionDesc& desc) {
  check_invariance(desc.op, desc.output);
  run(&Backend::attention, desc, desc.output);
}
void dispatch(const AttentionBackwardDesc& desc) {
  run(&Backend::attention_backward, desc, desc.grad);
}
void dispatch(const ImplicitGemmDesc& desc) {
  run(&Backend::implicit_gemm, desc, desc.gemm.outputs[0]);
}
void dispatch(const DirectConvDesc& desc) { run(&Backend::direct_conv, desc, desc.outputs[0]); }
void dispatch(const DirectConvWgradDesc& desc) {
  run(&Backend::direct_conv_wgrad, desc, desc.d_filters);
}

void dispatch(const MapListDesc& desc) {
  for (const MapDesc& each : desc.maps) show_views(each);
  try {
    backend_for(desc.maps[0].outputs[0].storage->device()).map_list(desc);
    counters.launches.fetch_add(1, std::memory_order_relaxed);
  } catch (const NotImplemented&) {
    for (const MapDesc& each : desc.maps) dispatch(each);
  }
}

void dispatch(const PreparedGemm& kernel, const GemmDesc& desc) {
  check_invariance("gemm", desc.outputs[0]);
  announce(desc);
  kernel.run(desc);
}

ViewObserver::ViewObserver(Callback callback)
    : callback_([own = std::move(callback), outer = observer](const View& view, Access access) {
        own(view, access);
        if (outer != nullptr) (*outer)(view, access);
      }),
      previous_(std::exchange(observer, &callback_)) {}

ViewObserver::~ViewObserver() { observer = previous_; }

}  // namespace tenfuse
