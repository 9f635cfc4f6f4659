#pragma once

#include <gtest/gtest.h>

#include "cuda/runtime/compiler.hpp"
#include "platform/environment.hpp"
#include "support/assertions.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/error.hpp"

namespace tenfuse::test {

inline const Device kGpu = DeviceType::Cuda;

/// For tests that compile, but run nothing.
class NeedsNvrtc : public testing::Test {
 protected:
  void SetUp() override {
    try {
      cuda::compiler_name();
    } catch (const BackendUnavailable& error) {
      if (platform::environment_variable("TENFUSE_TEST_NEEDS_NVRTC")) FAIL() << error.what();
      GTEST_SKIP() << error.what();
    }
  }
};

/// For the suites whose names start with Gpu.
class NeedsGpu : public testing::Test {
 protected:
  void SetUp() override {
    try {
      backend_for(kGpu);
    } catch (const BackendUnavailable& error) {
      GTEST_SKIP() << "no GPU to test: " << error.what();
    }
  }
};

}  // namespace tenfuse::test
