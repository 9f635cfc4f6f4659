#pragma once

#include "tenfuse/backend.hpp"

namespace tenfuse {

// Each runs a kernel on its views' device, or through the CPU if that backend lacks it, and counts
// it.
void dispatch(const MapDesc& desc);
void dispatch(const MapListDesc& desc);
void dispatch(const GemmDesc& desc);
void dispatch(const GroupedGemmDesc& desc);
void dispatch(const GemmPairDesc& desc);
void dispatch(const RotateAndCacheDesc& desc);
void dispatch(const ReduceDesc& desc);
void dispatch(const ArgmaxDesc& desc);
void dispatch(const SoftmaxDesc& desc);
void dispatch(const SoftmaxBackwardDesc& desc);
void dispatch(const IndexSelectDesc& desc);
void dispatch(const IndexAddDesc& desc);
void dispatch(const NormDesc& desc);
void dispatch(const NormBackwardDesc& desc);
void dispatch(const NormGradientsDesc& desc);
void dispatch(const ScanDesc& desc);
void dispatch(const ArgsortDesc& desc);
void dispatch(const AttentionDesc& desc);
void dispatch(const AttentionBackwardDesc& desc);
void dispatch(const ImplicitGemmDesc& desc);
void dispatch(const DirectConvDesc& desc);
void dispatch(const DirectConvWgradDesc& desc);
void dispatch(const PreparedGemm& kernel, const GemmDesc& desc);
void dispatch_dequantize(const BlocksDesc& desc);

enum class Access : uint8_t { Read, Write };

/// While it lives, it is shown every view that this thread hands to a kernel.
class ViewObserver {
 public:
  using Callback = std::function<void(const View&, Access)>;

  explicit ViewObserver(Callback callback);
  ViewObserver(const ViewObserver&) = delete;
  ViewObserver& operator=(const ViewObserver&) = delete;
  ~ViewObserver();

 private:
  Callback callback_;
  const Callback* previous_;
};

}  // namespace tenfuse
