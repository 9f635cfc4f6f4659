#include "cpu/kernels/layer.hpp"

#include "cpu/kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/layer.cpp"
#include "hwy/foreach_target.h"

#include "cpu/kernels/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenfuse::cpu::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR
LayerKernel find_layer_kernel(std::optional<UnaryOp> /*activation*/, DType /*dtype*/) {
  return nullptr;
}
#else

/// Moves whole packs.
template <class P>
struct Whole {
  template <class Stored>
  HWY_INLINE P read(const Stored* source) const {
    return load<P>(source);
  }
  template <class Stored>
  HWY_INLINE void write(const P& value, Stored* target) const {
    store(value, target);
  }
};

/// Moves the first `count` lanes of one vector.
struct FirstLanes {
  using P = Pack<float, 1>;
  size_t count;

  template <class Stored>
  HWY_INLINE P read(const Stored* source) const {
    const auto stored = hn::LoadN(hn::Rebind<Stored, Tag<float> >(), source, count);
    P value;
    if constexpr (sizeof(Stored) == 2) {
      value.part[0] = hn::PromoteTo(Tag<float>(), stored);
    } else {
      value.part[0] = stored;
    }
    return value;
  }
  template <class Stored>
  HWY_INLINE void write(const P& value, Stored* target) const {
    const hn::Rebind<Stored, Tag<float> > tag;
    if constexpr (sizeof(Stored) == 2) {
      hn::StoreN(hn::DemoteTo(tag, value.part[0]), tag, target, count);
    } else {
      hn::StoreN(value.part[0], tag, target, count);
    }
  }
};

template <class Stored, class Activation>
HWY_FLATTEN void finish_layer(const LayerOperands& operands, Extent extent) {
  const auto [all_sums, results, biases, residuals, preactivations] = operands;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const float* sums = all_sums.row<float>(row);
    const Stored *bias = biases.row<Stored>(row), *residual = residuals.row<Stored>(row);
    Stored *result = results.row<Stored>(row), *preactivation = preactivations.row<Stored>(row);
    const auto finish = [&](auto lanes, int64_t i) HWY_ATTR {
      auto z = lanes.read(sums + i);
      if (bias != nullptr) z = z + lanes.read(bias + i);
      if (preactivation != nullptr) lanes.write(z, preactivation + i);
      auto value = Activation{}(z);
      if (residual != nullptr) value = value + lanes.read(residual + i);
      lanes.write(value, result + i);
    };
    using Wide = WidePack<float>;
    int64_t i = 0;
    for (; i + Wide::kSize <= extent.columns; i += Wide::kSize) finish(Whole<Wide>{}, i);
    // AVX2's masked stores are slow.
    if constexpr (HWY_TARGET == HWY_AVX2) {
      for (; i + kLanes<float> <= extent.columns; i += kLanes<float>)
        finish(Whole<Pack<float, 1> >{}, i);
    }
    for (; i < extent.columns; i += kLanes<float>)
      finish(FirstLanes{static_cast<size_t>(std::min(extent.columns - i, kLanes<float>))}, i);
  }
}

template <class Activation>
LayerKernel layer_kernel_of(DType dtype, Activation /*activation*/) {
  if (dtype == DType::Float32) return &finish_layer<float, Activation>;
  return dtype == DType::BFloat16 ? &finish_layer<hwy::bfloat16_t, Activation> : nullptr;
}

LayerKernel find_layer_kernel(std::optional<UnaryOp> activation, DType dtype) {
#define TENFUSE_SPELL(formula) layer_kernel_of(dtype, [](auto x) HWY_ATTR { return formula; })
  if (!activation) return TENFUSE_SPELL(x);
  if (activation == UnaryOp::Relu) return TENFUSE_SPELL(relu(x));
  if (activation == UnaryOp::Gelu) return TENFUSE_SPELL(gelu(x));
  if (activation == UnaryOp::GeluTanh) return TENFUSE_SPELL(gelu_tanh(x));
  if (activation == UnaryOp::Silu) return TENFUSE_SPELL(silu(x));
  if (activation == UnaryOp::Sigmoid) return TENFUSE_SPELL(sigmoid(x));
  if (activation == UnaryOp::Tanh) return TENFUSE_SPELL(tanh(x));
  return nullptr;
#undef TENFUSE_SPELL
}
#endif

}  // namespace
}  // namespace tenfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenfuse::cpu {

LayerKernel layer_kernel(std::optional<UnaryOp> activation, DType dtype) {
  return TENFUSE_DISPATCH(find_layer_kernel)(activation, dtype);
}

}  // namespace tenfuse::cpu
#endif
