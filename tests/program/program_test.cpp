// Programs as backends get them: their slots, their reductions and their lifetime.

#include <gmock/gmock.h>

#include <map>
#include <thread>
#include <vector>

#include "expr/compile.hpp"
#include "expr/derive.hpp"
#include "expr/program_data.hpp"
#include "ops/core/launch.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse {
namespace {

constexpr int kMoreThanTheCacheHolds = 2000;

/// A different program for each `number`.
Program numbered(int number) {
  const Result result{Expr::operand(0) * (number + 2)};
  return compile({&result, 1}, std::vector<OperandType>(1));
}

/// Lives as long as the program that remembers it.
std::shared_ptr<int> make_token(const Program& /*program*/) { return std::make_shared<int>(); }

TEST(Program, ListsTheAccumulatorAmongItsInputsUnrounded) {
  const Result result{Expr::operand(1) + Expr::operand(0)};
  const std::vector<OperandType> types = {{OperandType::Kind::Accumulator, DType::BFloat16},
                                          {OperandType::Kind::Tensor, DType::BFloat16}};
  const Program program = compile({&result, 1}, types);
  ASSERT_EQ(program.inputs().size(), 2);
  for (const ProgramArgument& input : program.inputs()) {
    EXPECT_EQ(input.source, input.operand == 0 ? InputSource::Accumulator : InputSource::Memory);
    EXPECT_EQ(input.dtype, input.operand == 0 ? DType::Float32 : DType::BFloat16);
  }
}

TEST(Program, EveryBackendReducesAlongEitherAxis) {
  for (const Device device : {Device("cpu"), Device("cuda"), Device("webgpu")}) {
    try {
      backend_for(device);
    } catch (const BackendUnavailable&) {
      continue;
    }
    const Tensor x = ones({4, 4}, {.device = device});
    const std::vector<Operand> operands = {x};
    const auto gemm = [&](ReduceAxis axis, ReduceOp op) {
      const Formula formula(Result{Expr::operand(0), {}, axis, op});
      const Program& program = program_for(formula, operands, x.dtype());
      const std::vector<Tensor> outputs = allocate_outputs(program, x.shape(), device);
      backend_for(device).gemm(
          GemmArguments("test", program, x, x, x.shape(), operands, outputs).desc({}));
      return outputs[0].to_vector();
    };
    EXPECT_THAT(gemm(ReduceAxis::Rows, ReduceOp::Sum), testing::ElementsAre(16, 16, 16, 16));
    EXPECT_THAT(gemm(ReduceAxis::Columns, ReduceOp::Prod), testing::Each(256)) << device;
    EXPECT_THAT(gemm(ReduceAxis::Rows, ReduceOp::Max), testing::Each(4)) << device;
  }
}

TEST(Program, AnUnusedOneIsFreedWithWhatWasDerivedFromIt) {
  const Program held = numbered(-10);
  const int64_t returning = numbered(-11).id();
  const int64_t dropped = numbered(-12).id();
  const std::weak_ptr<int> derived = remembered<make_token>(
      derive(plan_saved(numbered(-12), 1), 1, {WantedGradient{}}).program.value());
  for (int i = 0; i < kMoreThanTheCacheHolds; ++i) {
    numbered(i);
    if (i % 100 == 0) numbered(-11);
  }
  EXPECT_EQ(numbered(-10), held);
  EXPECT_EQ(numbered(-11).id(), returning);
  EXPECT_TRUE(derived.expired());
  EXPECT_GT(numbered(-12).id(), dropped + kMoreThanTheCacheHolds / 2);
}

TEST(Program, ThreadsThatChurnTheCacheNeverShareAnIdBetweenPrograms) {
  std::array<std::vector<std::pair<int64_t, int>>, 3> seen;
  std::vector<std::thread> threads;
  threads.reserve(seen.size());
  for (auto& own : seen) {
    threads.emplace_back([&own] {
      for (int i = 0; i < kMoreThanTheCacheHolds; ++i) {
        const Program program = numbered(i);
        EXPECT_EQ(plan_saved(program, 1).forward, program);
        own.emplace_back(program.id(), i);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::map<int64_t, int> numbers;
  for (const auto& own : seen) {
    for (const auto& [id, number] : own)
      EXPECT_EQ(numbers.try_emplace(id, number).first->second, number);
  }
}

}  // namespace
}  // namespace tenfuse
