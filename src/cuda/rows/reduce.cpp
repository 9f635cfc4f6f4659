#include "cuda/rows/reduce.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "cuda/runtime/codegen.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cuda {
namespace {

// More would crowd the registers with accumulators.
constexpr int64_t kMostElementsPerLoad = 8;
// Below this the launch takes longer than the loads, which are then not worth another kernel.
constexpr int64_t kFewestPackedElements = 1 << 12;
// Few, short lines across memory, as a GEMM's partial results are, take the time of one thread's
// chain. That is shortest in small teams of single elements.
constexpr int64_t kShortExtent = 64, kFewShortLines = 1 << 15, kShortTeam = 4;

std::string_view reducer_name(Reducer reducer) {
  switch (reducer) {
    case Reducer::Max:
      return "MaxOf";
    case Reducer::Min:
      return "MinOf";
    case Reducer::Prod:
      return "ProductOf";
    case Reducer::LogSumExp:
      return "LogSumExpOf";
    case Reducer::Argmax:
      return "ArgmaxOf";
    case Reducer::Exponentials:
      return "ExponentialsOf";
    case Reducer::Moments:
      return "MomentsOf";
    case Reducer::Sum:
      break;
  }
  return "SumOf";
}

// Whether its values are structs, though its elements and its result are numbers.
bool has_inner_structs(Reducer reducer) {
  return reducer == Reducer::Argmax || reducer == Reducer::LogSumExp;
}

// The reduction of the values that `first` leaves for each split of a line.
Reduction next_pass(const Reduction& first) {
  const bool accumulates = first.reducer == Reducer::Sum || first.reducer == Reducer::Prod;
  const bool counts = accumulates && !is_floating(first.input);
  return {.reducer = first.reducer,
          .input = counts ? DType::Int64 : compute_type(first.input),
          .reads_structs = has_inner_structs(first.reducer) || first.reads_structs,
          .output = first.output};
}

// Memory runs at full speed with 32 bytes or more in flight for each thread.
int loads_in_flight(const ReduceKernel& kernel) {
  return static_cast<int>(
      std::clamp<int64_t>(32 / (element_bytes(kernel.reduction) * kernel.width), 4, 16));
}

int choose_width(const Reduction& reduction, const LineShape& shape, const arguments::Lines& input,
                 bool across) {
  if (reduction.reads_structs || shape.lines() * shape.extent < kFewestPackedElements) return 1;
  const int64_t bytes = itemsize(reduction.input);
  const int64_t width = std::min(kPackBytes / bytes, kMostElementsPerLoad);
  const int64_t alignment =
      common_alignment(input.data, {input.outer_stride, across ? input.stride : input.inner_stride,
                                    (across ? shape.inner : shape.extent) * bytes});
  const bool is_dense = (across ? input.inner_stride : input.stride) == bytes;
  return is_dense && alignment >= width * bytes ? static_cast<int>(width) : 1;
}

// Whether the order of a line's terms must follow from their number alone.
bool keeps_order(const Reduction& reduction) {
  return get_batch_invariant() && is_floating(reduction.input) &&
         reduction.reducer != Reducer::Max && reduction.reducer != Reducer::Min &&
         reduction.reducer != Reducer::Argmax;
}

Function load_kernel(Context& context, const ReduceKernel& kernel) {
  const Reduction& reduction = kernel.reduction;
  const KernelKey key{"reduce",
                      {static_cast<int64_t>(reduction.reducer),
                       static_cast<int64_t>(reduction.input), reduction.reads_structs,
                       static_cast<int64_t>(reduction.output), kernel.width, kernel.across}};
  return context.kernel(key, [&] { return kernel.source(); });
}

}  // namespace

Reducer reducer_for(ReduceOp op) {
  switch (op) {
    case ReduceOp::Max:
      return Reducer::Max;
    case ReduceOp::Min:
      return Reducer::Min;
    case ReduceOp::Prod:
      return Reducer::Prod;
    case ReduceOp::LogSumExp:
      return Reducer::LogSumExp;
    case ReduceOp::Sum:
      break;
  }
  return Reducer::Sum;
}

int64_t element_bytes(const Reduction& reduction) {
  if (!reduction.reads_structs) return itemsize(reduction.input);
  if (reduction.reducer == Reducer::Argmax) return 2 * itemsize(DType::Int64);
  return (reduction.reducer == Reducer::Moments ? 4 : 2) * itemsize(reduction.input);
}

std::string ReduceKernel::source() const {
  const bool writes_structs = reduction.reads_structs && !has_inner_structs(reduction.reducer);
  constexpr std::string_view kValue = "Reducer::Value";
  return concat("#include \"common/reducers.cuh\"\n",  //
                "using Reducer = ", reducer_name(reduction.reducer), "<",
                type_name(next_pass(reduction).input), ">;\n",  //
                "using In = ", reduction.reads_structs ? kValue : type_name(reduction.input),
                ";\n",                                                                            //
                "using Out = ", writes_structs ? kValue : type_name(reduction.output), ";\n",     //
                "constexpr int kWidth = ", width, ", kUnroll = ", loads_in_flight(*this), ";\n",  //
                "constexpr bool kAcross = ", across, ";\n#include \"rows/reduce.cuh\"\n");
}

void reduce_lines(Context& context, const Reduction& reduction, const LineShape& shape,
                  const arguments::Lines& input, void* output) {
  const bool is_ordered = keeps_order(reduction);
  const bool across = !is_ordered && shape.inner > 1 &&
                      (shape.extent == 1 || std::abs(input.inner_stride) <= std::abs(input.stride));
  if (across && shape.extent <= kShortExtent && shape.inner >= kWarp &&
      shape.lines() <= kFewShortLines) {
    const arguments::Teams teams = make_teams(shape, kShortTeam, kWarp, shape.extent);
    return context.launch(load_kernel(context, {reduction, 1, false}), launch_of(teams), teams,
                          input, output);
  }
  const int width = is_ordered ? 1 : choose_width(reduction, shape, input, across);
  const ReduceKernel kernel{reduction, width, across && width > 1};
  LineShape loads = shape;
  arguments::Lines packs = input;
  (across ? loads.inner : loads.extent) /= width;
  (across ? packs.inner_stride : packs.stride) *= width;

  const arguments::Teams teams = is_ordered
                                     ? plan_as_for_one_line(loads, loads_in_flight(kernel))
                                     : plan_reduction(loads, across, loads_in_flight(kernel));
  const Function function = load_kernel(context, kernel);
  if (teams.splits == 1) return context.launch(function, launch_of(teams), teams, packs, output);

  const Reduction next = next_pass(reduction);
  const LineShape splits{shape.outer, teams.splits, shape.inner};
  const auto scratch =
      allocate_storage(context.device(), splits.lines() * splits.extent * element_bytes(next));
  context.launch(function, launch_of(teams), teams, packs, scratch->handle());
  reduce_lines(context, next, splits, dense_lines(scratch->handle(), splits, element_bytes(next)),
               output);
}

void launch_reduce(Context& context, const ReduceDesc& desc) {
  const Reduction reduction{
      .reducer = reducer_for(desc.op), .input = desc.input.dtype, .output = desc.output.dtype};
  reduce_lines(context, reduction, line_shape(desc.input), lines_of(desc.input),
               desc.output.data());
}

void launch_argmax(Context& context, const ArgmaxDesc& desc) {
  const Reduction reduction{
      .reducer = Reducer::Argmax, .input = desc.input.dtype, .output = DType::Int64};
  reduce_lines(context, reduction, line_shape(desc.input), lines_of(desc.input),
               desc.output.data());
}

}  // namespace tenfuse::cuda
