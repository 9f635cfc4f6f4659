#include "cpu/hardware.hpp"

#include <gmock/gmock.h>
#include <sched.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "platform/memory.hpp"
#include "tenfuse/error.hpp"

namespace tenfuse::cpu {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(InstructionSet, IsTheBestThatTheProcessorHas) {
  EXPECT_EQ(choose_isa({}, {}), Isa::Scalar);
  EXPECT_EQ(choose_isa({}, {.avx2 = true}), Isa::Avx2);
  EXPECT_EQ(choose_isa({}, {.avx2 = true, .avx512 = true}), Isa::Avx512);
  EXPECT_EQ(choose_isa({}, {.avx2 = true, .avx512 = true, .amx = true}), Isa::Amx);
  EXPECT_EQ(choose_isa({}, {.neon = true}), Isa::Neon);
}

TEST(InstructionSet, FollowsAWishOrSaysWhatWouldDo) {
  EXPECT_EQ(choose_isa("avx2", {.avx2 = true, .avx512 = true}), Isa::Avx2);
  EXPECT_THAT([] { choose_isa("sse", {.avx2 = true}); },
              ThrowsMessage<InvalidArgument>(HasSubstr("avx2, scalar")));
  EXPECT_THAT([] { choose_isa("amx", {.neon = true}); },
              ThrowsMessage<BackendUnavailable>(HasSubstr("neon, scalar")));
}

class Cgroup : public testing::Test {
 protected:
  ~Cgroup() override { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << '\n';
  }
  std::optional<int> quota() const {
    return platform::cgroup_processor_quota(root_ / "self", root_);
  }
  int64_t memory_room(int64_t held = 0, int64_t swap = 0) const {
    return platform::cgroup_memory_room(root_ / "self", root_, held, swap);
  }

 private:
  std::filesystem::path root_ = testing::TempDir() + "tenfuse-cgroup-" + std::to_string(getpid());
};

TEST_F(Cgroup, Version2TakesTheTightestAncestorRoundedUp) {
  write("self", "0::/pod/box");
  write("pod/box/cpu.max", "max 100000");
  EXPECT_EQ(quota(), std::nullopt);
  write("cpu.max", "800000 100000");
  write("pod/cpu.max", "250000 100000");
  EXPECT_EQ(quota(), 3);
}

TEST_F(Cgroup, Version1ReadsOnlyTheCpuController) {
  write("self", "4:cpuset:/other\n3:cpu,cpuacct:/box");
  for (const std::string group : {"cpu/box", "cpu/other"})
    write(group + "/cpu.cfs_period_us", "100000");
  write("cpu/other/cpu.cfs_quota_us", "100000");
  write("cpu/box/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(quota(), std::nullopt);
  write("cpu/box/cpu.cfs_quota_us", "400000");
  EXPECT_EQ(quota(), 4);
}

TEST_F(Cgroup, Version2LeavesTheMemoryThatNoAncestorUses) {
  write("self", "0::/pod/box");
  write("pod/box/memory.max", "max");
  EXPECT_EQ(memory_room(), INT64_MAX);
  write("pod/box/memory.max", "1000");
  EXPECT_EQ(memory_room(300), 700);
  write("pod/memory.max", "2000");
  write("pod/memory.stat", "file 400\ninactive_anon 1000\nactive_anon 500");
  EXPECT_EQ(memory_room(300), 500);
  EXPECT_EQ(memory_room(300, 5000), 5500);
  write("pod/box/memory.swap.max", "0");
  EXPECT_EQ(memory_room(300, 5000), 700);
}

TEST_F(Cgroup, Version1LeavesTheMemoryUnderItsLimit) {
  write("self", "4:memory:/box");
  write("memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(memory_room(), INT64_MAX);
  write("memory/box/memory.limit_in_bytes", "1000");
  write("memory/box/memory.stat", "active_anon 1\ntotal_active_anon 100\ntotal_cache 800");
  EXPECT_EQ(memory_room(), 900);
  write("memory/box/memory.memsw.limit_in_bytes", "1200");
  EXPECT_EQ(memory_room(0, 5000), 1100);
}

TEST_F(Cgroup, MissingOrOddFilesMeanNoQuota) {
  EXPECT_EQ(quota(), std::nullopt);
  write("self", "\nnonsense\n:/\n0::/");
  write("cpu.max", "5 0");
  EXPECT_EQ(quota(), std::nullopt);
}

TEST(UsableProcessors, KeepToTheAffinityMask) {
#if defined(__linux__)
  std::thread([] {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof(mask), &mask), 0);
    EXPECT_EQ(platform::usable_processors(), 1);
  }).join();
#else
  GTEST_SKIP() << "only Linux has an affinity mask";
#endif
}

}  // namespace
}  // namespace tenfuse::cpu
