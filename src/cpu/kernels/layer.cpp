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

using Wide = WidePack<float>;

/// Moves a pack that lies along a row.
struct Along {
  int64_t row, column;

  template <class Stored>
  HWY_INLINE Wide read(const Matrix& source) const {
    return load<Wide>(source.row<Stored>(row) + column);
  }
  template <class Stored>
  HWY_INLINE void write(const Wide& value, const Matrix& target) const {
    store(value, target.row<Stored>(row) + column);
  }
};

/// Moves a pack of the first `count` lanes of a vector in each of several rows, the last repeated.
struct Across {
  int64_t row, last_row, column;
  size_t count;

  template <class Stored>
  HWY_INLINE Stored* part(const Matrix& matrix, int i) const {
    return matrix.row<Stored>(std::min(row + i, last_row)) + column;
  }
  template <class Stored>
  HWY_INLINE Wide read(const Matrix& source) const {
    Wide value;
    TENFUSE_UNROLL
    for (int i = 0; i < Wide::kParts; ++i)
      value.part[i] = load_part(part<Stored>(source, i), count);
    return value;
  }
  template <class Stored>
  HWY_INLINE void write(const Wide& value, const Matrix& target) const {
    TENFUSE_UNROLL
    for (int i = 0; i < Wide::kParts; ++i)
      store_part(value.part[i], part<Stored>(target, i), count);
  }
};

template <class Stored, class Activation>
HWY_FLATTEN void finish_layer(const LayerOperands& given, Extent extent) {
  const LayerOperands operands = given;
  const auto finish = [&](const auto& lanes) HWY_ATTR {
    const auto& [sums, result, bias, skip, residual, preactivation] = operands;
    Wide z = lanes.template read<float>(sums);
    if (bias.data != nullptr) z = z + lanes.template read<Stored>(bias);
    if (skip.data != nullptr) z = z + lanes.template read<Stored>(skip);
    if (preactivation.data != nullptr) lanes.template write<Stored>(z, preactivation);
    Wide value = Activation{}(z);
    if (residual.data != nullptr) value = value + lanes.template read<Stored>(residual);
    lanes.template write<Stored>(value, result);
  };
  const int64_t whole = extent.columns / Wide::kSize * Wide::kSize;
  for (int64_t first = 0; first < extent.rows; first += Wide::kParts) {
    const int64_t last = std::min(first + Wide::kParts, extent.rows) - 1;
    for (int64_t row = first; row <= last; ++row) {
      for (int64_t i = 0; i < whole; i += Wide::kSize) finish(Along{row, i});
    }
    for (int64_t i = whole; i < extent.columns; i += kLanes<float>)
      finish(
          Across{first, last, i, static_cast<size_t>(std::min(extent.columns - i, kLanes<float>))});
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
