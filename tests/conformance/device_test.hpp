#pragma once

// Every backend passes this suite.
//
// TENFUSE_TEST_DEVICES ("cpu", "cuda,webgpu") names the devices, which must then be present. By
// default it is cpu, cuda and webgpu, and an absent one skips. TENFUSE_TEST_FULL=1 adds the tests
// that need gigabytes. A test's name ends in its case, as in "/cuda_float16_exp".
//
// Each op, dtype and layout costs a GPU a compile, while sizes are free. So tests are small, for
// the sake of sharding, and loop over sizes.

#include <gtest/gtest.h>

#include <ostream>
#include <string>
#include <vector>

#include "support/formula.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {

using DTypes = std::vector<DType>;

DTypes floats();
/// float32, and the two half-precision dtypes, which take other kernels.
DTypes single_and_half_precision();
DTypes fp8s();
DTypes integers();
DTypes every_dtype();

struct Case {
  std::string device;
  DType dtype = DType::Float32;
  /// An op, a layout or a seed.
  int variant = 0;
  std::string name;
};

std::ostream& operator<<(std::ostream& stream, const Case& test_case);

/// Each chosen device with each dtype.
std::vector<Case> cases(const DTypes& dtypes = {DType::Float32});
/// Those with each seed below `count`.
std::vector<Case> seeded_cases(const DTypes& dtypes, int count);
void add_variant(std::vector<Case>& list, const DTypes& dtypes, int variant, std::string_view name);

/// Each chosen device with each dtype and each value of an enum.
template <class Range>
std::vector<Case> cases(const DTypes& dtypes, const Range& variants) {
  std::vector<Case> list;
  for (const auto variant : variants) {
    add_variant(list, dtypes, static_cast<int>(variant), name(variant));
  }
  return list;
}

/// Draws inputs of the case's dtype on its device, and fails a test that falls back to the CPU.
class DeviceTest : public testing::TestWithParam<Case>, public Inputs {
 public:
  DeviceTest();

 protected:
  void SetUp() override;
  void TearDown() override;

  static Device device() { return GetParam().device; }
  static DType dtype() { return GetParam().dtype; }
  static TensorOptions on() { return {.dtype = dtype(), .device = device()}; }
  template <class T>
  static T variant() {
    return static_cast<T>(GetParam().variant);
  }

  /// Why the device lacks `dtype`, which only a WebGPU adapter may; empty if it has it.
  static std::string lack_of(DType dtype);
  /// Leaves NaN in the cached blocks that small outputs will be given next.
  void dirty_memory();
};

#define SKIP_WITHOUT(dtype) \
  if (const std::string reason = lack_of(dtype); !reason.empty()) GTEST_SKIP() << reason

// NOLINTBEGIN(bugprone-macro-parentheses)
#define CONFORMANCE_SUITE(Name, ...)                               \
  using Name = DeviceTest;                                         \
  INSTANTIATE_TEST_SUITE_P(, Name, testing::ValuesIn(__VA_ARGS__), \
                           testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace tenfuse::test
