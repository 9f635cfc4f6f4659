#include "tenfuse/backend.hpp"

#include "core/fail.hpp"

namespace tenfuse {
namespace {

[[noreturn]] void lacks(const char* method) {
  fail<NotImplemented>(method, "this device's backend does not have it");
}

}  // namespace

void Backend::map(const MapDesc& /*desc*/) { lacks("map"); }
void Backend::map_list(const MapListDesc& /*desc*/) { lacks("map_list"); }
void Backend::gemm(const GemmDesc& /*desc*/) { lacks("gemm"); }
void Backend::grouped_gemm(const GroupedGemmDesc& /*desc*/) { lacks("grouped_gemm"); }
void Backend::reduce(const ReduceDesc& /*desc*/) { lacks("reduce"); }
void Backend::argmax(const ArgmaxDesc& /*desc*/) { lacks("argmax"); }
void Backend::softmax(const SoftmaxDesc& /*desc*/) { lacks("softmax"); }
void Backend::softmax_backward(const SoftmaxBackwardDesc& /*desc*/) { lacks("softmax_backward"); }
void Backend::index_select(const IndexSelectDesc& /*desc*/) { lacks("index_select"); }
void Backend::index_add(const IndexAddDesc& /*desc*/) { lacks("index_add"); }
void Backend::norm(const NormDesc& /*desc*/) { lacks("norm"); }
void Backend::norm_backward(const NormBackwardDesc& /*desc*/) { lacks("norm_backward"); }
void Backend::norm_gradients(const NormGradientsDesc& /*desc*/) { lacks("norm_gradients"); }
void Backend::scan(const ScanDesc& /*desc*/) { lacks("scan"); }
void Backend::argsort(const ArgsortDesc& /*desc*/) { lacks("argsort"); }
void Backend::attention(const AttentionDesc& /*desc*/) { lacks("attention"); }
void Backend::attention_backward(const AttentionBackwardDesc& /*desc*/) {
  lacks("attention_backward");
}
void Backend::implicit_gemm(const ImplicitGemmDesc& /*desc*/) { lacks("implicit_gemm"); }
void Backend::direct_conv(const DirectConvDesc& /*desc*/) { lacks("direct_conv"); }
void Backend::direct_conv_wgrad(const DirectConvWgradDesc& /*desc*/) { lacks("direct_conv_wgrad"); }
void Backend::gemm_pair(const GemmPairDesc& /*desc*/) { lacks("gemm_pair"); }
void Backend::rotate_and_cache(const RotateAndCacheDesc& /*desc*/) { lacks("rotate_and_cache"); }
void Backend::dequantize(const BlocksDesc& /*desc*/) { lacks("dequantize"); }
void Backend::quantize(const BlocksDesc& /*desc*/) { lacks("quantize"); }
std::string Backend::source(const Program& /*program*/) const { lacks("source"); }
double Backend::measure_peak_flops(DType /*dtype*/) { lacks("measure_peak_flops"); }
std::function<void()> Backend::record(const std::function<void()>& /*work*/) { lacks("record"); }

std::unique_ptr<PreparedGemm> Backend::prepare_gemm(const GemmDesc& /*desc*/, bool /*constant_b*/) {
  lacks("prepare_gemm");
}

}  // namespace tenfuse
