#include "conformance/device_test.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <sstream>

namespace tenfuse::test {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::vector<std::string> chosen_devices() {
  std::istringstream list(variable("TENFUSE_TEST_DEVICES"));
  std::vector<std::string> devices;
  for (std::string device; std::getline(list, device, ',');) devices.push_back(device);
  if (devices.empty()) return {"cpu", "cuda", "webgpu"};
  return devices;
}

/// Why `device` cannot be used; empty if it can.
std::string absence_of(Device device) {
  try {
    backend_for(device);
    if (device.is_cpu()) exp(Inputs().normal({1}));
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

bool may_be_absent(Device device) {
  return device.is_cpu() ? !variable("TENFUSE_CPU_ISA").empty()
                         : variable("TENFUSE_TEST_DEVICES").empty();
}

}  // namespace

DTypes floats() { return {DType::Float64, DType::Float32, DType::Float16, DType::BFloat16}; }
DTypes single_and_half_precision() { return {DType::Float32, DType::Float16, DType::BFloat16}; }
DTypes fp8s() { return {DType::Float8E4M3FN, DType::Float8E5M2}; }
DTypes integers() { return {DType::Int64, DType::Int32, DType::Int8, DType::UInt8}; }
DTypes every_dtype() { return {kAllDTypes.begin(), kAllDTypes.end()}; }

std::ostream& operator<<(std::ostream& stream, const Case& test_case) {
  return stream << test_case.name;
}

void add_variant(std::vector<Case>& list, const DTypes& dtypes, int variant,
                 std::string_view label) {
  for (const std::string& device : chosen_devices()) {
    for (const DType dtype : dtypes) {
      std::string title = device + "_" + std::string(name(dtype));
      if (!label.empty()) title.append("_").append(label);
      std::ranges::replace(title, ':', '_');
      list.push_back({device, dtype, variant, title});
    }
  }
}

std::vector<Case> cases(const DTypes& dtypes) {
  std::vector<Case> list;
  add_variant(list, dtypes, 0, "");
  return list;
}

std::vector<Case> seeded_cases(const DTypes& dtypes, int count) {
  std::vector<Case> list;
  for (int seed = 0; seed < count; ++seed) add_variant(list, dtypes, seed, std::to_string(seed));
  return list;
}

DeviceTest::DeviceTest() : Inputs(dtype(), device(), 1 + 1000 * GetParam().variant) {}

void DeviceTest::SetUp() {
  reset_stats();
  static std::map<Device, std::string> absences;
  if (!absences.contains(device())) absences[device()] = absence_of(device());
  if (const std::string& reason = absences[device()]; !reason.empty()) {
    ASSERT_TRUE(may_be_absent(device())) << reason;
    GTEST_SKIP() << reason;
  }
  SKIP_WITHOUT(dtype());
}

void DeviceTest::TearDown() { EXPECT_EQ(stats().cpu_fallbacks, 0); }

std::string DeviceTest::lack_of(DType dtype) {
  const DeviceType type = device().type();
  if (type != DeviceType::WebGpu && type != DeviceType::Metal) return "";
  if (dtype == DType::Float32 || dtype == DType::Int32 || dtype == DType::Bool) return "";
  try {
    const Tensor x = Inputs(dtype, device()).normal({4});
    host(dtype == DType::Int64 ? x * x : x.astype(DType::Float32));
  } catch (const DTypeMismatch& error) {
    return error.what();
  }
  return "";
}

void DeviceTest::dirty_memory() {
  Tensors blocks;
  for (int i = 0; i < 16; ++i) {
    blocks.push_back(tensor(std::vector(32, kNaN), {.dtype = DType::Float32}));
  }
}

}  // namespace tenfuse::test
