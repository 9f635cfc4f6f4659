#include "cuda/runtime/disk_cache.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "cuda/support.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSource = R"(extern "C" __global__ void set(int* x) { *x = 1; })";

class DiskCache : public NeedsNvrtc {
 protected:
  void SetUp() override {
    NeedsNvrtc::SetUp();
    if (IsSkipped()) return;
    ASSERT_NE(mkdtemp(directory_.data()), nullptr);
    image_ = cuda::compile(kSource, "sm_80").image;
  }

  void TearDown() override { fs::remove_all(directory_); }

  /// How many compiles it takes to get the right cubin.
  int64_t compiles_to_fetch() const {
    reset_stats();
    EXPECT_TRUE(cuda::cached_cubin(directory_, kSource, "sm_80") == image_);
    return stats().compiles;
  }

  std::vector<fs::path> entries() const {
    return {fs::directory_iterator(directory_ + "/cuda"), {}};
  }

  std::string directory_ = testing::TempDir() + "tenfuse-cache-XXXXXX";
  std::string image_;
};

TEST_F(DiskCache, CompilesOncePerSourceAndArchitecture) {
  EXPECT_EQ(compiles_to_fetch(), 1);
  EXPECT_EQ(compiles_to_fetch(), 0);
  EXPECT_TRUE(cuda::cached_cubin(directory_, kSource, "sm_89") != image_);
  cuda::cached_cubin(directory_, std::string(kSource) + "\n", "sm_80");
  EXPECT_EQ(entries().size(), 3);
}

TEST_F(DiskCache, ReplacesATruncatedEntry) {
  compiles_to_fetch();
  const fs::path entry = entries().at(0);
  for (const uintmax_t size : {fs::file_size(entry) - 1, uintmax_t{20}, uintmax_t{0}}) {
    fs::resize_file(entry, size);
    EXPECT_EQ(compiles_to_fetch(), 1);
    EXPECT_EQ(compiles_to_fetch(), 0);
  }
}

TEST_F(DiskCache, ReplacesAnEntryWithOneWrongBit) {
  compiles_to_fetch();
  const fs::path entry = entries().at(0);
  const auto size = static_cast<int64_t>(fs::file_size(entry));
  for (const int64_t offset : {int64_t{0}, int64_t{30}, size / 2, size - 1}) {
    {
      std::fstream file(entry, std::ios::in | std::ios::out | std::ios::binary);
      const int byte = file.seekg(offset).get();
      file.seekp(offset).put(static_cast<char>(byte ^ 1));
    }
    EXPECT_EQ(compiles_to_fetch(), 1);
  }
}

TEST_F(DiskCache, IgnoresAnotherKernelsEntryUnderItsName) {
  compiles_to_fetch();
  const fs::path entry = entries().at(0);
  fs::remove(entry);
  cuda::cached_cubin(directory_, kSource, "sm_89");
  fs::rename(entries().at(0), entry);
  EXPECT_EQ(compiles_to_fetch(), 1);
}

// Permissions do not stop root, so these put something in the way instead.
TEST_F(DiskCache, WorksWhereItCannotMakeItsFolder) {
  std::ofstream(directory_ + "/cuda") << "a file";
  EXPECT_EQ(compiles_to_fetch(), 1);
  EXPECT_EQ(compiles_to_fetch(), 1);
}

TEST_F(DiskCache, WorksWhereItCannotWriteItsEntry) {
  compiles_to_fetch();
  const fs::path entry = entries().at(0);
  fs::remove(entry);
  fs::create_directory(entry);
  EXPECT_EQ(compiles_to_fetch(), 1);
  EXPECT_EQ(entries().size(), 1);
}

TEST_F(DiskCache, WorksWithNoFolder) {
  EXPECT_TRUE(cuda::cached_cubin("", kSource, "sm_80") == image_);
}

TEST_F(DiskCache, IsSharedByProcessesThatFillAndEmptyItAtOnce) {
  const auto churn = [&] {
    bool right = true;
    for (int round = 0; round < 6; ++round) {
      right &= cuda::cached_cubin(directory_, kSource, "sm_80") == image_;
      std::error_code ignored;
      if (round % 2 == 0) fs::remove_all(directory_ + "/cuda", ignored);
    }
    return right;
  };
  const pid_t child = fork();
  if (child == 0) _exit(churn() ? 0 : 1);
  EXPECT_TRUE(churn());
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  compiles_to_fetch();
  EXPECT_EQ(entries().size(), 1);
}

}  // namespace
}  // namespace tenfuse::test
