#pragma once

#include <gtest/gtest.h>

#include <optional>

#include "support/assertions.hpp"
#include "tenfuse/tenfuse.hpp"
#include "webgpu/backend.hpp"
#include "webgpu/gemm_select.hpp"

namespace tenfuse::test {

/// The first adapter under other limits, or with its GEMM kernel chosen by the test.
class TestBackend : public webgpu::WebGpuBackend {
 public:
  /// Registers a new one on a custom device of its own.
  static TestBackend& start(const webgpu::Hardware& hardware);

  TestBackend(const webgpu::Adapter& adapter, Device device)
      : WebGpuBackend(adapter, device), device_(device) {}

  Device device() const { return device_; }
  void pin(std::optional<webgpu::GemmKernel> kernel) { pinned_ = kernel; }
  void gemm(const GemmDesc& desc) override;

 private:
  Device device_;
  std::optional<webgpu::GemmKernel> pinned_;
};

/// Skips without an adapter, and fails a test that falls back to the CPU.
class AdapterTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  static Device device() { return DeviceType::WebGpu; }
  static webgpu::Hardware hardware() { return webgpu::adapters()[0].hardware; }
};

}  // namespace tenfuse::test
