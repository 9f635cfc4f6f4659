#include "tenfuse/ops/gemm_plan.hpp"

#include <algorithm>
#include <bit>

#include "backend/dispatch.hpp"
#include "core/arithmetic.hpp"
#include "core/layout.hpp"
#include "ops/core/apply_gemm.hpp"
#include "ops/core/quantized.hpp"
#include "ops/fused/builtin_epilogue.hpp"
#include "ops/fused/epilogue_state.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse {
namespace {

constexpr const char* kOp = "GemmPlan";
constexpr int64_t kAlignment = 16;
constexpr uint64_t kGpuCacheLine = 128;

/// The dense memory that a plan expects for one argument.
struct Slot {
  const char* name;
  Shape shape;
  DType dtype;
  Device device;
  bool column_major = false;

  Strides strides() const {
    Strides result = contiguous_strides(shape);
    if (column_major) {
      result[-1] = std::max<int64_t>(shape[-2], 1);
      result[-2] = 1;
    }
    return result;
  }

  Tensor on(std::shared_ptr<Storage> storage, int64_t byte_offset = 0) const {
    return {std::move(storage), dtype, shape, strides(), byte_offset};
  }

  int64_t bytes() const { return shape.numel() * itemsize(dtype); }

  /// A tensor with no memory, and no more alignment than a run promises.
  Tensor stand_in() const {
    return on(
        std::make_shared<Storage>(device, nullptr, bytes() + kAlignment, Storage::Kind::Borrowed),
        kAlignment);
  }

  Tensor at(const void* address) const {
    if (reinterpret_cast<uintptr_t>(address) % kAlignment != 0 ||
        (address == nullptr && bytes() > 0)) {
      fail<InvalidArgument>(kOp, "the address of ", name, " is null, or not aligned to ",
                            kAlignment, " bytes");
    }
    return from_memory(const_cast<void*>(address), dtype, shape, strides(), device);
  }

  /// A matrix's slot with room to start each line on a cache line, or as near to that as half as
  /// much memory again allows.
  Slot padded() const {
    Slot wider = *this;
    int64_t& length = wider.shape[column_major ? -2 : -1];
    const int64_t line = length * itemsize(dtype);
    const auto unit = std::clamp<uint64_t>(std::bit_floor<uint64_t>(line / 2), 1, kGpuCacheLine);
    length = round_up(line, static_cast<int64_t>(unit)) / itemsize(dtype);
    return wider;
  }

  /// A copy of `x` at the start of each axis of `room`.
  Tensor copy_of(const Tensor& x, const Slot& room) const {
    check_alike(kOp, name, x, stand_in());
    Tensor copy(allocate_storage(device, room.bytes()), dtype, shape, room.strides());
    assign(copy, x.detach());
    return copy;
  }

  /// `x` itself if it lies as expected, else a copy.
  Tensor conform(const Tensor& x) const {
    check_alike(kOp, name, x, stand_in());
    const int64_t start =
        has_addresses(device) ? reinterpret_cast<intptr_t>(x.data()) : x.byte_offset();
    const Strides expected = strides();
    bool fits = start % kAlignment == 0;
    for (int64_t axis = 0; axis < shape.size(); ++axis) {
      fits &= shape[axis] == 1 || x.strides()[axis] == expected[axis];
    }
    return fits ? on(x.storage(), x.byte_offset()) : copy_of(x, *this);
  }
};

/// The tensors of one run.
struct Arguments {
  Tensor a;
  Tensor b;
  std::vector<Tensor> operands;
  Tensor out;
};

Shape matrix_shape(const GemmDescriptor& problem, int64_t rows, int64_t columns) {
  return problem.batch ? Shape{*problem.batch, rows, columns} : Shape{rows, columns};
}

/// A descriptor's arguments and program.
struct PlanProblem {
  GemmDescriptor descriptor;
  Slot a;
  Slot b;
  Slot out;
  std::vector<Slot> operands;

  explicit PlanProblem(const GemmDescriptor& problem)
      : descriptor(problem),
        a{"a", matrix_shape(problem, problem.m, problem.k), problem.dtype, problem.device,
          problem.layout == LayoutSku::Crr || problem.layout == LayoutSku::Ccr},
        b{"b", matrix_shape(problem, problem.k, problem.n), problem.dtype, problem.device,
          problem.layout == LayoutSku::Rcr || problem.layout == LayoutSku::Ccr},
        out{"out", matrix_shape(problem, problem.m, problem.n),
            problem.out_dtype.value_or(matmul_dtype(problem.dtype)), problem.device} {
    if (problem.epilogue.requires_bias())
      operands.push_back({"bias", {problem.n}, out.dtype, out.device});
    if (problem.epilogue == EpilogueKind::BiasResidual)
      operands.push_back({"residual", out.shape, out.dtype, out.device});
    for (const OperandSpec& spec : problem.operands) {
      operands.push_back({"an operand", spec.shape, spec.dtype, out.device});
    }
    const Arguments given = stand_ins();
    std::vector<Operand> list(given.operands.begin(), given.operands.end());
    if (problem.custom) {
      const detail::EpilogueState& state = problem.custom->state();
      custom_ = std::make_shared<Formula>(Result{state.formula.results()[0].value, out.dtype});
      call_.emplace(gemm_call(kOp, given.a, given.b, *custom_, state.complete(kOp, list, true)));
      return;
    }
    list.resize(2);
    call_.emplace(builtin_call(kOp, given.a, given.b,
                               {.bias = list[0].tensor(),
                                .activation = problem.epilogue.activation(),
                                .residual = list[1].tensor(),
                                .out_dtype = out.dtype}));
  }

  Arguments stand_ins() const {
    Arguments arguments{a.stand_in(), b.stand_in(), {}, out.stand_in()};
    for (const Slot& slot : operands) arguments.operands.push_back(slot.stand_in());
    return arguments;
  }

  void check_operand_count(size_t count) const {
    if (count != operands.size()) {
      fail<InvalidArgument>(kOp, "the ", name(descriptor.epilogue), " epilogue takes ",
                            operands.size(), " operands, but ", count, " were given");
    }
  }

  /// The descriptor was checked when the plan was made, and the tensors against its slots.
  GemmArguments bind(const Arguments& arguments) const {
    std::vector<Operand> list = call_->operands;
    for (size_t i = 0; i < arguments.operands.size(); ++i) {
      const bool is_residual = i == 1 && !descriptor.custom;
      list[is_residual ? size_t{BuiltinEpilogue::Residual} : i + 1] = arguments.operands[i];
    }
    return {kOp, call_->program, arguments.a, arguments.b, out.shape, list, {&arguments.out, 1}};
  }

 private:
  std::shared_ptr<const Formula> custom_;
  /// On stand-ins.
  std::optional<ProgramCall> call_;
};

GemmDescriptor checked(GemmDescriptor descriptor) {
  if (std::min({descriptor.m, descriptor.n, descriptor.k, descriptor.batch.value_or(1)}) < 0) {
    fail<InvalidArgument>(kOp, "m, n, k and batch must be 0 or more");
  }
  if (descriptor.custom && descriptor.epilogue == EpilogueKind::Identity)
    descriptor.epilogue = EpilogueKind::Custom;
  const bool is_custom = descriptor.epilogue == EpilogueKind::Custom;
  if (is_custom != descriptor.custom.has_value() || (!is_custom && !descriptor.operands.empty())) {
    fail<InvalidArgument>(kOp, "the kind Custom, a custom function and its operands go together");
  }
  if (is_custom && descriptor.custom->result_count() != 1) {
    fail<InvalidArgument>(kOp, "the custom function has ", descriptor.custom->result_count(),
                          " results; a plan takes one");
  }
  if (is_custom && descriptor.custom->state().has_reduced_result())
    fail<InvalidArgument>(kOp, "a plan writes a matrix; for a reduced result, call fused_matmul");
  return descriptor;
}

/// An empty problem never runs, so it gets the kernel of the smallest one that does.
GemmDescriptor at_least_one(GemmDescriptor descriptor) {
  const auto raise = [](int64_t& size) { size = std::max<int64_t>(size, 1); };
  raise(descriptor.m);
  raise(descriptor.n);
  if (descriptor.batch) raise(*descriptor.batch);
  for (OperandSpec& spec : descriptor.operands) std::ranges::for_each(spec.shape, raise);
  return descriptor;
}

}  // namespace

struct GemmPlan::State {
  PlanProblem problem;
  GemmPreference preference;
  Tensor weight{};
  /// Null if the backend prepares none. Each run is then an ordinary GEMM.
  std::shared_ptr<const PreparedGemm> kernel{};

  void prepare() {
    const PlanProblem runnable(at_least_one(problem.descriptor));
    Arguments arguments = runnable.stand_ins();
    const bool packs = weight.defined() && problem.out.bytes() > 0;
    if (packs) arguments.b = weight;
    try {
      kernel = backend_for(problem.out.device)
                   .prepare_gemm(runnable.bind(arguments).desc(preference), packs);
    } catch (const NotImplemented&) {
      kernel = nullptr;
    }
  }

  void run(const Arguments& arguments) const {
    if (arguments.out.size() == 0) return;
    const GemmArguments bound = problem.bind(arguments);
    if (kernel == nullptr) return dispatch(bound.desc(preference));
    dispatch(*kernel, bound.desc(preference));
  }
};

GemmPlan::GemmPlan(GemmDescriptor descriptor, GemmPreference preference) {
  if (preference.arch && descriptor.device.type() != DeviceType::Cuda) {
    fail<InvalidArgument>(kOp, name(*preference.arch),
                          " is a CUDA architecture, and cannot serve on ", descriptor.device);
  }
  preference.allow_tf32 |= get_allow_tf32();
  State state{PlanProblem(checked(std::move(descriptor))), preference};
  state.prepare();
  state_ = std::make_shared<const State>(std::move(state));
}

const GemmDescriptor& GemmPlan::descriptor() const { return state_->problem.descriptor; }

GemmSku GemmPlan::sku() const {
  const KernelChoice choice =
      state_->kernel != nullptr
          ? state_->kernel->choice()
          : KernelChoice{.target = "unprepared", .reason = "the backend chooses on each run"};
  return {choice, descriptor().layout, descriptor().epilogue};
}

void GemmPlan::pack_weight(const Tensor& b) {
  State state = *state_;
  state.weight = state.problem.b.copy_of(b, state.problem.b.padded());
  state.prepare();
  state_ = std::make_shared<const State>(std::move(state));
}

Tensor GemmPlan::run(const Tensor& a, const Tensor& b, std::span<const Tensor> operands) const {
  const PlanProblem& problem = state_->problem;
  if (b.defined() == state_->weight.defined()) {
    fail<InvalidArgument>(kOp, b.defined() ? "the plan has a packed weight; leave b out"
                                           : "b is missing; give it, or call pack_weight");
  }
  problem.check_operand_count(operands.size());
  for (const Tensor& x : {a, b}) check_dense(kOp, x);
  Arguments arguments{
      problem.a.conform(a),
      b.defined() ? problem.b.conform(b) : state_->weight,
      {},
      empty(problem.out.shape, {.dtype = problem.out.dtype, .device = problem.out.device})};
  for (size_t i = 0; i < operands.size(); ++i)
    arguments.operands.push_back(problem.operands[i].conform(operands[i]));
  state_->run(arguments);
  return arguments.out;
}

void GemmPlan::run(const GemmPointers& pointers) const {
  const PlanProblem& problem = state_->problem;
  problem.check_operand_count(pointers.operands.size());
  Arguments arguments{problem.a.at(pointers.a),
                      state_->weight.defined() ? state_->weight : problem.b.at(pointers.b),
                      {},
                      problem.out.at(pointers.out)};
  bool overlaps =
      may_overlap(arguments.a, arguments.out) || may_overlap(arguments.b, arguments.out);
  for (size_t i = 0; i < pointers.operands.size(); ++i) {
    const Tensor& operand =
        arguments.operands.emplace_back(problem.operands[i].at(pointers.operands[i]));
    overlaps |= may_overlap(operand, arguments.out) && !is_same_view(operand, arguments.out);
  }
  if (overlaps)
    fail<InvalidArgument>(kOp, "out overlaps an input; only a residual may be the same memory");
  const ScopedContext context({.stream = pointers.stream, .allocate = current_context().allocate});
  state_->run(arguments);
}

}  // namespace tenfuse
