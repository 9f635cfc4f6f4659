#include <gtest/gtest.h>

int main(int argc, char** argv) {
  constexpr int kNothingRan = 77;
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  const testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  const bool ran = tests.skipped_test_count() < tests.test_to_run_count();
  return status != 0 || ran ? status : kNothingRan;
}
