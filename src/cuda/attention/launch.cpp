#include "cuda/attention/launch.hpp"

#include <algorithm>
#include <bit>
#include <climits>
#include <cstring>
#include <future>
#include <vector>

#include "backend/host_capture.hpp"
#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/attention/source.hpp"
#include "cuda/gemm/gemm.hpp"
#include "cuda/gemm/operand_copy.hpp"
#include "cuda/runtime/codegen.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/runtime.hpp"

namespace tenfuse::cuda {
namespace {

using arguments::Strided;
using enum AttentionPass;

// The kernels add a query's index to a key's in 32 bits.
constexpr int64_t kMaxLength = int64_t{1} << 29;
// Of the splits' outputs. Beyond this, one block takes longer over them than another launch would.
constexpr int64_t kMostMergedByAThread = 512;

arguments::PerSequence per_sequence(const View& view) {
  const Strided values = strided(view);
  return {values.data, values.batch * itemsize(view.dtype), view.dtype == DType::Int64};
}

// Whether each row is contiguous, and starts and ends on 16 bytes.
bool has_aligned_rows(const View& view) {
  if (view.storage == nullptr) return true;
  const Strided rows = strided(view);
  const int64_t bytes = itemsize(view.dtype);
  return rows.column == 1 &&
         common_alignment(rows.data, {rows.batch * bytes, rows.head * bytes, rows.row * bytes,
                                      view.shape[-1] * bytes}) == kPackBytes;
}

// The kernels' `struct Functions`: for each, its views and then its numbers, and room for one of
// either where it has none.
class FunctionArguments {
 public:
  explicit FunctionArguments(const AttentionDesc& desc) {
    int64_t* word = words_.data();
    for (const auto* function : {&desc.score_mod, &desc.mask_mod, &desc.keep}) {
      const size_t inputs = *function ? (*function)->inputs.size() : 0;
      const size_t scalars = *function ? (*function)->scalars.size() : 0;
      for (size_t i = 0; i < inputs; ++i) {
        const Strided view = strided((*function)->inputs[i]);
        std::memcpy(word + i * kViewWords, &view, sizeof view);
      }
      word += std::max<size_t>(inputs, 1) * kViewWords;
      if (*function) {
        std::copy_n(pack_scalars((*function)->program, (*function)->scalars).begin(), scalars,
                    word);
      }
      word += std::max<size_t>(scalars, 1);
    }
  }

 private:
  static constexpr size_t kViewWords = sizeof(Strided) / sizeof(int64_t);

  std::array<int64_t, 3 * (kMaxInputs * kViewWords + kMaxScalars)> words_;
};

struct Pass {
  AttentionPass kind;
  /// The two resident ones, and then the two streamed ones.
  std::array<View, 4> operands;
  std::array<View, 2> results;
};

// One forward or backward call: its scratch memory, and what all its kernels are told.
class Call {
 public:
  Call(Context& context, const IndexFaults& faults, const AttentionDesc& desc)
      : context_(context), desc_(desc), problem_(describe(desc)), functions_(desc) {
    const int64_t keys = desc.key.shape[2];
    if (std::max(problem_.queries, keys) > kMaxLength) {
      fail<InvalidArgument>(desc.op, "there are ", problem_.queries, " queries and ", keys,
                            " keys; on CUDA the most is ", kMaxLength);
    }
    Strided seen = strided(desc.seen);
    seen.column = std::exchange(seen.row, 0);
    arguments.heads = static_cast<int>(desc.query.shape[1]);
    arguments.group_size = static_cast<int>(problem_.group_size);
    arguments.queries = static_cast<int>(problem_.queries);
    arguments.keys = static_cast<int>(keys);
    arguments.width = static_cast<int>(problem_.width);
    arguments.value_width = static_cast<int>(problem_.value_width);
    arguments.causal = desc.causal;
    arguments.scale = static_cast<float>(desc.scale);
    arguments.keep_scale = static_cast<float>(desc.keep ? desc.keep_scale : 1);
    arguments.statistics = reinterpret_cast<float*>(strided(desc.statistics).data);
    arguments.kv_start = per_sequence(desc.kv_start);
    arguments.kv_length = per_sequence(desc.kv_length);
    arguments.q_offset = per_sequence(desc.q_offset);
    arguments.blocks = strided(desc.blocks);
    arguments.seen = seen;
    arguments.fault = faults.address();
    arguments.op = desc.op;
  }

  int64_t all_heads() const { return desc_.query.shape[0] * desc_.query.shape[1]; }
  const AttentionProblem& problem() const { return problem_; }

  template <class T>
  T* allocate(int64_t count) {
    scratch_.push_back(allocate_storage(context_.device(), count * int64_t{sizeof(T)}));
    return static_cast<T*>(scratch_.back()->handle());
  }

  /// `view`, or a copy if neither TMA nor `cp.async` could read that.
  View readable(View view) {
    const Strided rows = strided(view);
    if (!has_aligned_rows(view) || std::min({rows.batch, rows.head, rows.row}) < 0 ||
        (rows.row == 0 && view.shape[2] > 1)) {
      scratch_.push_back(OperandCopier(context_, view.dtype).copy(view, -1));
    }
    return view;
  }

  Function helper(const char* entry) const {
    return context_.kernel({entry, {static_cast<int64_t>(problem_.dtype)}}, [&] {
      return attention_helper_source(entry + sizeof("attention"), problem_.dtype);
    });
  }

  /// Loads the kernels of `passes`. If the first has to be compiled, the others are meanwhile.
  void load(std::span<const Pass> passes) const {
    if (passes.size() < 2) return;
    std::vector<std::future<void>> others;
    kernel(tiling_of(passes[0]), [&] {
      for (const Pass& pass : passes.subspan(1)) {
        others.push_back(std::async(std::launch::async, [this, tiling = tiling_of(pass)] {
          const Context::Current current(context_);
          kernel(tiling, [] {});
        }));
      }
    });
  }

  /// `counter` is zero on the device, or null.
  void run(const Pass& pass, unsigned* counter = nullptr) {
    const auto& [kind, operands, results] = pass;
    const AttentionTiling tiling = tiling_of(pass);
    const Function function = kernel(tiling, [] {});
    for (size_t i = 0; i < 2; ++i) {
      arguments.resident[i] = strided(operands[i]);
      arguments.streamed[i] = strided(operands[2 + i]);
      arguments.results[i] = strided(results[i]);
    }
    number_tiles(tiling);
    Launch launch{.grid = {arguments.tiles},
                  .block = {static_cast<unsigned>(tiling.threads())},
                  .shared_bytes = shared_bytes(problem_.dtype, tiling),
                  .overlap = true};
    if (!tiling.is_sm90) return run_sm80(function, launch, tiling);

    launch.grid.x = std::min<unsigned>(arguments.tiles, context_.hardware().multiprocessors);
    const bool is_dynamic = has_uneven_tiles() && launch.grid.x < arguments.tiles;
    if (has_uneven_tiles() && counter == nullptr) {
      // Loaded even if it is not run, so that a longer sequence compiles nothing.
      const Function zero = helper("attention_zero");
      if (is_dynamic) {
        counter = allocate<unsigned>(1);
        context_.launch(zero, {.grid = {1}, .block = {1}, .overlap = true}, counter);
      }
    }
    arguments.tiles_taken = is_dynamic ? counter : nullptr;
    context_.launch(function, launch, arguments, functions_, tensor_maps(operands, tiling));
  }

  arguments::Attention arguments{};

 private:
  AttentionTiling tiling_of(const Pass& pass) const {
    AttentionProblem problem = problem_;
    problem.aligned_results = std::ranges::all_of(pass.results, has_aligned_rows);
    problem.batch_invariant = get_batch_invariant();
    return select_attention(problem, pass.kind, context_.hardware(), arch_ceiling());
  }

  template <class OnMiss>
  Function kernel(const AttentionTiling& tiling, const OnMiss& on_miss) const {
    return context_.kernel(attention_key(desc_, tiling), [&] {
      on_miss();
      KernelSource source(attention_source(desc_, tiling));
      for (const auto* each : {&desc_.score_mod, &desc_.mask_mod, &desc_.keep}) {
        if (*each) source.programs.push_back((*each)->program);
      }
      return source;
    });
  }

  bool has_uneven_tiles() const {
    return desc_.causal || desc_.mask_mod || desc_.kv_start.storage != nullptr ||
           desc_.kv_length.storage != nullptr;
  }

  void number_tiles(const AttentionTiling& tiling) {
    const bool key_rows = has_key_rows(tiling.pass);
    const int64_t group = problem_.group_size;
    const int64_t rows = key_rows ? arguments.keys : problem_.queries * (tiling.folded ? group : 1);
    const int64_t heads = all_heads() / (key_rows || tiling.folded ? group : 1);
    const int64_t row_tiles = ceil_div(rows, tiling.rows);
    const int64_t splits = tiling.folded ? arguments::count_splits(arguments.keys) : 1;
    if (heads > INT_MAX / (row_tiles * splits)) {
      fail<InvalidArgument>(desc_.op, "the call needs more than ", INT_MAX, " tiles");
    }
    // A section has the heads whose streamed operands fill a third of the L2, but enough tiles that
    // the short ones can make up for the long ones.
    const Hardware& hardware = context_.hardware();
    const int64_t streamed_rows =
        key_rows ? problem_.queries * group : ceil_div(arguments.keys, group);
    const int64_t bytes =
        streamed_rows * (problem_.width + problem_.value_width) * itemsize(problem_.dtype);
    int64_t section =
        std::max(hardware.l2_bytes / 3 / bytes, ceil_div(2 * hardware.multiprocessors, row_tiles));
    arguments.tiles = heads * row_tiles * splits;
    arguments.row_tiles = row_tiles;
    arguments.splits = splits;
    arguments.section_heads = has_uneven_tiles() && !tiling.folded ? std::min(section, heads) : 1;
  }

  // Only a graph has zeros of its own without a launch. Null if a kernel had better merge.
  unsigned* merge_counters(const AttentionTiling& tiling) const {
    const int64_t rows = std::min<int64_t>(problem_.queries * problem_.group_size, tiling.rows);
    if (rows * problem_.value_width * arguments.splits > kMostMergedByAThread * tiling.threads())
      return nullptr;
    auto& capture = dynamic_cast<HostCapture&>(backend_for(context_.device()));
    if (!capture.is_capturing()) return nullptr;
    const std::vector<unsigned> zeros(arguments.tiles / arguments.splits);
    const auto bytes = static_cast<int64_t>(std::span(zeros).size_bytes());
    return static_cast<unsigned*>(capture.allocate_for_graph(zeros.data(), bytes).get());
  }

  void run_sm80(const Function& function, const Launch& launch, const AttentionTiling& tiling) {
    const int64_t rows = all_heads() * problem_.queries;
    if (arguments.splits > 1) {
      const int64_t count = rows * arguments.splits;
      const int64_t pitch = padded_width(problem_.value_width);
      arguments.split_outputs = allocate<float>(count * (pitch + 2));
      arguments.split_statistics = arguments.split_outputs + count * pitch;
      arguments.splits_done = merge_counters(tiling);
    }
    context_.launch(function, launch, arguments, functions_);
    if (!tiling.folded || arguments.splits_done != nullptr) return;
    // Loaded even if it is not run, so that a longer cache compiles nothing.
    const Function reduce = helper("attention_reduce_splits");
    if (arguments.splits == 1) return;
    const auto threads = static_cast<unsigned>(padded_width(problem_.value_width));
    context_.launch(reduce, {.grid = linear_grid(rows), .block = {threads}, .overlap = true},
                    arguments);
  }

  // A box is one strip of a `SwizzledTile`.
  static std::array<TensorMap, 4> tensor_maps(const std::array<View, 4>& operands,
                                              const AttentionTiling& tiling) {
    std::array<TensorMap, 4> maps;
    for (size_t i = 0; i < maps.size(); ++i) {
      const View& view = operands[i];
      if (view.storage == nullptr) continue;
      encode_tensor_map(maps[i], view.data(), itemsize(view.dtype),
                        {{{view.shape[3], 1, std::min(padded_width(view.shape[3]), 64)},
                          {view.shape[2], view.strides[2], i < 2 ? tiling.rows : tiling.columns},
                          {view.shape[1], view.strides[1]},
                          {view.shape[0], view.strides[0]}}});
    }
    return maps;
  }

  Context& context_;
  const AttentionDesc& desc_;
  AttentionProblem problem_;
  FunctionArguments functions_;
  std::vector<std::shared_ptr<Storage>> scratch_;
};

}  // namespace

Strided strided(const View& view) {
  const auto stride = [&](int64_t axis) {
    return axis < view.shape.size() && view.shape[axis] > 1 ? view.strides[axis] : 0;
  };
  return {view.storage == nullptr ? nullptr : reinterpret_cast<char*>(view.data()), stride(0),
          stride(1), stride(2), stride(3)};
}

AttentionProblem describe(const AttentionDesc& desc) {
  return {.dtype = desc.query.dtype,
          .width = desc.query.shape[3],
          .value_width = desc.value.shape[3],
          .queries = desc.query.shape[2],
          .group_size = desc.query.shape[1] / desc.key.shape[1],
          .has_score_mod = desc.score_mod.has_value(),
          .has_mask_mod = desc.mask_mod.has_value(),
          .has_dropout = desc.keep.has_value()};
}

void launch_attention(Context& context, const IndexFaults& faults, const AttentionDesc& desc) {
  Call call(context, faults, desc);
  std::vector<Pass> passes = {
      {Forward,
       {call.readable(desc.query), {}, call.readable(desc.key), call.readable(desc.value)},
       {desc.output}}};
  // Backward is likely to follow. Its `score_mod` would be another program, with the slope.
  const bool fits_both = fits_key_and_value_gradients(call.problem());
  if (desc.statistics.storage != nullptr && !desc.score_mod && fits_both &&
      desc.query.shape[2] > 1) {
    passes.push_back({QueryGradient, {}, {desc.output}});
    passes.push_back({KeyValueGradient, {}, {desc.output}});
  }
  call.load(passes);
  call.run(passes[0]);
}

void launch_attention_backward(Context& context, const IndexFaults& faults,
                               const AttentionBackwardDesc& desc) {
  const AttentionDesc& forward = desc.forward;
  Call call(context, faults, forward);
  const View query = call.readable(forward.query), grad = call.readable(desc.grad);
  const View key = call.readable(forward.key), value = call.readable(forward.value);

  arguments::Attention& shared = call.arguments;
  shared.padded_queries = static_cast<int>(round_up(shared.queries, kAttentionBlock));
  const int64_t rows = call.all_heads() * shared.padded_queries;
  shared.terms = call.allocate<arguments::QueryTerms>(rows / 2);
  unsigned* counter = call.allocate<unsigned>(arguments::kBackwardPasses);
  context.launch(call.helper("attention_prepare"), launch_of(rows * arguments::kPrepareLanes),
                 arguments::PrepareArguments{.heads = shared.heads,
                                             .queries = shared.queries,
                                             .padded_queries = shared.padded_queries,
                                             .value_width = shared.value_width,
                                             .output = strided(call.readable(forward.output)),
                                             .grad = strided(grad),
                                             .grad_lse = strided(desc.grad_lse),
                                             .statistics = shared.statistics,
                                             .terms = shared.terms,
                                             .counters = counter});

  std::vector<Pass> passes;
  if (desc.d_query.storage != nullptr)
    passes.push_back({QueryGradient, {query, grad, key, value}, {desc.d_query}});
  const bool of_key = desc.d_key.storage != nullptr, of_value = desc.d_value.storage != nullptr;
  const std::array operands = {key, value, query, grad};
  if (of_key && of_value && fits_key_and_value_gradients(call.problem())) {
    passes.push_back({KeyValueGradient, operands, {desc.d_key, desc.d_value}});
  } else {
    if (of_key) passes.push_back({KeyGradient, operands, {desc.d_key}});
    if (of_value) passes.push_back({ValueGradient, operands, {View{}, desc.d_value}});
  }
  call.load(passes);
  for (const Pass& pass : passes) call.run(pass, counter++);
}

}  // namespace tenfuse::cuda
