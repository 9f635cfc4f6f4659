// A save that is cut short leaves the old tensors or the new ones, whole.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <thread>

#include "io/files.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/ops/creation.hpp"

namespace tenfuse::test {
namespace {

class Interrupted : public Files, public testing::WithParamInterface<const char*> {
 protected:
  Interrupted() { path += GetParam(); }

  static bool is_npy() { return std::string_view(GetParam()) == ".npy"; }
  static bool is_sharded() { return std::string_view(GetParam()).ends_with(".json"); }

  /// Each tensor is larger than the one before, and every element is `value`.
  TensorMap filled_with(int value) const {
    TensorMap tensors;
    for (int i = 1; i <= (is_npy() ? 1 : 3); ++i) {
      tensors["arr_" + std::to_string(i - 1)] = full({i * 1000}, value);
    }
    return tensors;
  }

  void write(const TensorMap& tensors) const {
    save(path, tensors, {}, is_sharded() ? SaveOptions{.max_shard_bytes = 1} : SaveOptions{});
  }

  bool holds(const TensorMap& expected) const {
    const TensorMap found = load(path);
    return found.size() == expected.size() && std::ranges::all_of(found, [&](const auto& named) {
             return named.second.template to_vector<int64_t>() ==
                    expected.at(named.first).template to_vector<int64_t>();
           });
  }

  const TensorMap first = filled_with(1);
  const TensorMap second = filled_with(2);
};

INSTANTIATE_TEST_SUITE_P(, Interrupted,
                         testing::Values(".safetensors", ".safetensors.index.json", ".npy",
                                         ".npz"));

TEST_P(Interrupted, ByKillLeavesAWholeFileAndLittleElse) {
  write(first);
  const int64_t files = file_count();
  Inputs random;
  int changes = 0;
  for (int kills = 0; kills < 100 || changes < 3; ++kills) {
    const bool held_first = holds(first);
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      alarm(60);
      try {
        for (bool is_second = held_first;; is_second = !is_second)
          write(is_second ? second : first);
      } catch (...) {
        _exit(1);
      }
    }
    // The wait grows, so that on any disk some saves are cut short at each step, and some finish.
    std::this_thread::sleep_for(std::chrono::microseconds(random.below(500 + kills * kills * 2)));
    kill(child, SIGKILL);
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << status;
    ASSERT_TRUE(holds(first) || holds(second)) << "after " << kills << " kills";
    // At most one unfinished copy of each file, and a lock.
    ASSERT_LE(file_count(), 3 * files + 1) << "after " << kills << " kills";
    changes += holds(first) != held_first ? 1 : 0;
  }
  write(first);
  EXPECT_LE(file_count(), is_sharded() ? 2 * files : files);
}

TEST_P(Interrupted, ByAFullDiskLeavesTheOldFileAndNothingElse) {
  write(first);
  const int64_t files = file_count();
  rlimit original{};
  getrlimit(RLIMIT_FSIZE, &original);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  for (const rlim_t bytes : {0, 100, is_npy() ? 8000 : 20'000}) {
    const rlimit small = {bytes, original.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
    const AssertionResult refused =
        fails(typeid(InvalidArgument), [&] { write(second); }, {folder});
    setrlimit(RLIMIT_FSIZE, &original);
    EXPECT_TRUE(refused);
    EXPECT_TRUE(holds(first));
    EXPECT_EQ(file_count(), files);
  }
  std::signal(SIGXFSZ, handler);
}

}  // namespace
}  // namespace tenfuse::test
