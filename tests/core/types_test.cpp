#include "support/assertions.hpp"
#include "support/formats.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

TEST(DType, NamesParseBack) {
  for (const DType dtype : kAllDTypes) EXPECT_EQ(parse_dtype(name(dtype)), dtype);
  EXPECT_EQ(name(DType::Float8E4M3FN), "float8_e4m3fn");
  EXPECT_FAILS(InvalidArgument, parse_dtype("float"), "\"float\"", "float32");
}

TEST(DType, PromotesAsPyTorchDoes) {
  using enum DType;
  const std::array<DType, 3> rows[] = {
      {Float32, Float64, Float64}, {Float16, BFloat16, Float32}, {Float16, Float32, Float32},
      {Int64, Float16, Float16},   {Int32, Int64, Int64},        {UInt8, Int32, Int32},
      {Bool, UInt8, UInt8},        {Bool, BFloat16, BFloat16},   {Bool, Bool, Bool}};
  for (const auto& [a, b, result] : rows) {
    EXPECT_EQ(promote_types(a, b), result) << a << " and " << b;
    EXPECT_EQ(promote_types(b, a), result) << b << " and " << a;
  }
}

TEST(DType, TypesThatDoNotHoldEachOtherPromoteToOneThatHoldsBoth) {
  EXPECT_EQ(promote_types(DType::Int8, DType::UInt8), DType::Int32);
  EXPECT_EQ(promote_types(DType::Float8E4M3FN, DType::Float8E5M2), DType::Float32);
}

TEST(Device, ParsesAndPrints) {
  EXPECT_EQ(to_string(Device()), "cpu");
  EXPECT_EQ(to_string(Device("cuda")), "cuda:0");
  EXPECT_EQ(Device("webgpu:2"), Device(DeviceType::WebGpu, 2));
  EXPECT_EQ(Device("metal:1").type(), DeviceType::Metal);
  EXPECT_LT(Device("cpu"), Device("cuda:0"));
  EXPECT_LT(Device("cuda:2"), Device("cuda:10"));
}

TEST(Device, RefusesOtherNames) {
  for (const char* text : {"", "gpu", "CUDA", "cuda:", "cuda:-1", "cuda:1x", "cuda:0:0", "cpu:1",
                           "cuda:99999999999"}) {
    EXPECT_FAILS(InvalidArgument, Device(text), "device: ") << text;
  }
}

TEST(Shape, CountsItsElements) {
  EXPECT_EQ(Shape().numel(), 1);
  EXPECT_EQ(Shape({3, 0, 5}).numel(), 0);
  EXPECT_EQ(Shape({1 << 20, 1 << 20}).numel(), int64_t{1} << 40);
  EXPECT_EQ(contiguous_strides({2, 3, 4}), (Strides{12, 4, 1}));
}

TEST(Shape, RefusesNegativeSizesOverflowAndTooManyAxes) {
  EXPECT_FAILS(InvalidArgument, Shape({2, -3}).numel(), "[2, -3]");
  EXPECT_FAILS(InvalidArgument, Shape({int64_t{1} << 32, int64_t{1} << 32}).numel());
  EXPECT_FAILS(InvalidArgument, Shape::filled(kMaxRank, 1).push_back(1), "12");
}

TEST(Shape, BroadcastsFromTheLastAxis) {
  EXPECT_EQ(broadcast_shapes({5, 1, 3}, {4, 1}), (Shape{5, 4, 3}));
  EXPECT_EQ(broadcast_shapes({1}, {0}), (Shape{0}));
  EXPECT_FAILS(BroadcastIncompatible, broadcast_shapes({2, 3}, {2}, "add"), "add: ", "[2, 3]",
               "[2]");
}

TEST(Scalar, KeepsItsKindAndIntegersExactly) {
  EXPECT_EQ(Scalar(true).dtype(), DType::Bool);
  EXPECT_EQ(Scalar(1.F).dtype(), DType::Float64);
  EXPECT_EQ(Scalar(INT64_MAX - 1).to_int64(), INT64_MAX - 1);
  EXPECT_EQ(Scalar(-2.9).to_int64(), -2);
  EXPECT_EQ(Scalar(-1e300).to_int64(), INT64_MIN);
  EXPECT_EQ(Scalar(kNaN).to_int64(), 0);
}

TEST(Scalar, StoresAsTheFormatsAreDefined) {
  Inputs inputs(DType::Float64);
  for (const double scale : {1e-7, 1e-2, 3.0, 300.0, 5e4, 1e10}) {
    for (const double value : host(inputs.normal({200}, {.scale = scale})).values) {
      for (const DType dtype : kAllDTypes) {
        std::byte unaligned[9];
        Scalar(value).store(unaligned + 1, dtype);
        const double expected = reference::convert(value, dtype);
        ASSERT_EQ(reference::decode(unaligned + 1, dtype), expected) << value << " as " << dtype;
        ASSERT_EQ(Scalar::load(unaligned + 1, dtype).to_double(), expected);
      }
    }
  }
}

TEST(Scalar, StoresPyTorchsBitPatterns) {
  struct Row {
    double value;
    DType dtype;
    uint16_t bits;
  };
  for (const auto& [value, dtype, bits] :
       {Row{0.1, DType::Float16, 0x2e66}, Row{65504, DType::Float16, 0x7bff},
        Row{-0.1, DType::BFloat16, 0xbdcd}, Row{448, DType::Float8E4M3FN, 0x7e},
        Row{0x1p-9, DType::Float8E4M3FN, 0x01}, Row{-kInf, DType::Float8E5M2, 0xfc}}) {
    uint16_t stored = 0;
    Scalar(value).store(&stored, dtype);
    EXPECT_EQ(stored, bits) << value << " as " << dtype;
  }
}

TEST(Tensor, AnUndefinedOneRefusesUse) {
  const Tensor none;
  EXPECT_FALSE(none.defined());
  EXPECT_FAILS(InvalidArgument, none.shape(), "undefined");
  EXPECT_FAILS(InvalidArgument, exp(none), "undefined");
  EXPECT_FAILS(InvalidArgument, ones({2}) + none, "undefined");
  EXPECT_FAILS(InvalidArgument, matmul(ones({2}), none), "undefined");
  EXPECT_FAILS(InvalidArgument, none.backward(), "undefined");
}

TEST(Tensor, AViewMustLieInsideItsStorage) {
  const auto storage = asarray({0.F, 1.F, 2.F, 3.F}).storage();
  EXPECT_TRUE(has_values(Tensor(storage, DType::Float32, {2}, {-2}, 12), {3, 1}));
  EXPECT_FAILS(InvalidArgument, Tensor(storage, DType::Float32, {5}, {1}));
  EXPECT_FAILS(InvalidArgument, Tensor(storage, DType::Float32, {2}, {-1}));
  EXPECT_FAILS(InvalidArgument, Tensor(storage, DType::Float32, {2}, {1}, 2));
  EXPECT_FAILS(InvalidArgument, Tensor(storage, DType::Float32, {3}, {INT64_MAX / 2}));
  EXPECT_FAILS(InvalidArgument, Tensor(storage, DType::Float32, {2, 2}, {1}));
  EXPECT_FAILS(InvalidArgument, Tensor(nullptr, DType::Float32, {1}, {1}));
}

TEST(Tensor, AxesOfSizeOneDoNotAffectContiguity) {
  const auto storage = zeros({12}).storage();
  EXPECT_TRUE(Tensor(storage, DType::Float32, {3, 1, 4}, {4, 99, 1}).is_contiguous());
  EXPECT_FALSE(Tensor(storage, DType::Float32, {3, 2}, {4, 1}).is_contiguous());
  EXPECT_FALSE(Tensor(storage, DType::Float32, {3}, {0}).is_contiguous());
}

TEST(Tensor, ItemNeedsExactlyOneElement) {
  EXPECT_EQ(full({1, 1}, INT64_MAX - 1).item<int64_t>(), INT64_MAX - 1);
  EXPECT_FAILS(ShapeMismatch, ones({2}).item(), "[2]");
  EXPECT_FAILS(ShapeMismatch, ones({0}).item(), "[0]");
}

TEST(Storage, CountsLiveAndPeakBytesOnceForAllItsViews) {
  reset_stats();
  const int64_t before = stats().live_bytes;
  {
    const Tensor x = empty({1000});
    const Tensor view = slice(x, 0, 0, 10);
    EXPECT_EQ(stats().live_bytes - before, 4000);
  }
  EXPECT_EQ(stats().live_bytes, before);
  EXPECT_EQ(stats().peak_bytes - before, 4000);
  reset_stats();
  EXPECT_EQ(stats().peak_bytes, before);
}

}  // namespace
}  // namespace tenfuse::test
