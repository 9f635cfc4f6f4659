// `fused_attention` and `create_block_mask`.

#include <algorithm>

#include "autograd/engine.hpp"
#include "core/layout.hpp"
#include "ops/array/indexing.hpp"
#include "ops/array/joining.hpp"
#include "ops/core/check.hpp"
#include "ops/fused/attention/analysis.hpp"
#include "ops/fused/attention/problem.hpp"
#include "tenfuse/attention_descriptors.hpp"
#include "tenfuse/ops/checkpoint.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {

struct detail::BlockMaskState {
  Shape shape;
  Device device;
  /// Without its causal terms.
  attention::Trace trace;
  bool causal;
  /// Of each load's tensor.
  std::vector<uint64_t> versions{};
  /// Absent where the mask is too large to keep, or depends on an axis that was to broadcast.
  std::optional<attention::Masking> classified{};
};

namespace attention {
namespace {

constexpr const char* kOp = "fused_attention";
/// Indices stay within int32, and so do their differences.
constexpr int64_t kLargestSize = int64_t{1} << 30;
/// What the composite route leaves of a kernel's inputs for the functions.
constexpr int kMostScoreInputs = kMaxInputs - 7, kMostMaskInputs = kMaxInputs - 5;
/// How many elements are gathered at once, where there is one for each score.
constexpr int64_t kDenseElements = int64_t{16} << 20;

using SharedAnalysis = std::shared_ptr<const Analysis>;

void check_sizes(const char* op, const Shape& scores) {
  if (std::ranges::min(scores) >= 0 && std::ranges::max(scores) <= kLargestSize) return;
  fail<InvalidArgument>(op, "the batch, heads, queries and keys are ", scores,
                        "; each must be from 0 to 2^30");
}

/// Null if nothing is left of the mask.
SharedAnalysis analyse_mask(const Trace& mask, const Grid& grid, bool has_offset) {
  if (is_true(mask.value)) return nullptr;
  return std::make_shared<const Analysis>(grid.op(), mask, grid.shape(), DType::Float32,
                                          grid.device(), has_offset, kMostMaskInputs);
}

bool is_dense(const SharedAnalysis& analysis) {
  return analysis != nullptr && analysis->dense_shape();
}

std::vector<Chunk> dense_chunks(const Shape& scores, std::initializer_list<SharedAnalysis> all) {
  std::optional<Shape> shape;
  for (const SharedAnalysis& analysis : all) {
    if (is_dense(analysis))
      shape = broadcast_shapes(shape.value_or(Shape()), *analysis->dense_shape());
  }
  if (!shape) return {{0, scores[kQueries], scores[kKeys]}};
  return chunks_of(*shape, kDenseElements, kAttentionBlock);
}

/// Gives `masking`, which has no function yet, the one of `analysis`.
void bind_mask(const Analysis& analysis, Grid& grid, std::optional<int64_t> first_query,
               const Tensor& q_offset, Masking& masking) {
  const auto guard = no_grad();
  Bound bound = bind(analysis, grid, first_query, q_offset);
  if (bound.fault) check_reads(grid, *bound.fault, masking);
  masking.function = std::move(bound.function);
  classify(grid, masking);
}

/// What a call is to give beside its output, and what it need not compute again.
struct Request {
  bool with_lse = false;
  bool with_statistics = false;
  AttentionSaved known{};
};

/// A call whose functions are yet to be bound.
struct Call {
  Problem problem;
  SharedAnalysis score_mod;
  SharedAnalysis mask_mod;
  Request request;

  /// `part` is `problem`, or its queries from `first_query` on.
  FusedAttentionForward run(Problem part, std::optional<int64_t> first_query) const {
    Grid grid = part.grid();
    const Tensor& q_offset = problem.masking.q_offset;
    if (mask_mod != nullptr) bind_mask(*mask_mod, grid, first_query, q_offset, part.masking);
    if (score_mod != nullptr) {
      Bound bound = bind(*score_mod, grid, first_query, q_offset);
      const auto guard = no_grad();
      if (bound.fault) check_reads(grid, *bound.fault, part.masking);
      part.score_mod = std::move(bound.function);
    }
    AttentionSaved saved = request.known;
    if (!saved.output.defined() && !request.with_statistics) {
      const auto [output, lse] = attend(part, request.with_lse);
      return {{output, {}}, lse};
    }
    if (saved.output.defined()) {
      const int64_t first = first_query.value_or(0), last = first + part.scores()[kQueries];
      saved = {slice(saved.output, kQueries, first, last),
               contiguous(slice(saved.statistics, kQueries, first, last))};
    } else {
      saved = forward(part, true);
    }
    return {saved, attend(part, request.with_lse, saved).lse};
  }

  /// One kernel for each chunk. Backward gathers again what a chunk read, so that none of it is
  /// kept.
  FusedAttentionForward run_in(const std::vector<Chunk>& chunks) const {
    const DType dtype = problem.query.dtype();
    // The chunks' gradients for these add up in float32.
    const auto widened = [&](const Tensor& x) {
      return autograd::is_tracked(x) ? x.astype(compute_type(dtype)) : x;
    };
    const std::vector<Tensor> inputs = {problem.query, widened(problem.key),
                                        widened(problem.value)};
    std::vector<Tensor> outputs, statistics, logs;
    for (const Chunk& chunk : chunks) {
      const auto run_chunk = [call = *this, chunk, dtype](const std::vector<Tensor>& given) {
        Problem part = call.problem;
        part.query = slice(given[0], kQueries, chunk.first, chunk.last);
        part.key = given[1].astype(dtype);
        part.value = given[2].astype(dtype);
        part.dropout.first_query = chunk.first;
        if (Tensor& offset = part.masking.q_offset; part.masking.causal) {
          offset = offset.defined()
                       ? offset.astype(DType::Int64) + chunk.first
                       : full({1, 1, 1, 1}, chunk.first, {.device = part.query.device()});
        }
        const auto [saved, lse] = call.run(std::move(part), chunk.first);
        return std::vector{saved.output, lse,
                           call.request.with_statistics ? saved.statistics : Tensor()};
      };
      const std::vector<Tensor> results = checkpoint(run_chunk, inputs);
      outputs.push_back(results[0]);
      logs.push_back(results[1]);
      statistics.push_back(results[2]);
    }
    const auto joined = [](const std::vector<Tensor>& parts) {
      return parts[0].defined() ? join(kOp, parts, kQueries) : Tensor();
    };
    // First, since g++ 12 would destroy the nested aggregate twice if this threw after it.
    const Tensor lse = joined(logs);
    return {{joined(outputs), joined(statistics)}, lse};
  }
};

Tensor per_sequence(const char* name, const Tensor& x, const Problem& problem) {
  if (!x.defined()) return x;
  check_index_dtype(kOp, name, x);
  common_device(kOp, {problem.query, x});
  check_broadcasts(kOp, name, x, {problem.query.shape()[kBatch]});
  return reshape(x, {x.size(), 1, 1, 1});
}

void check_block_mask(const detail::BlockMaskState& mask, const Problem& problem) {
  const Shape scores = problem.scores();
  if (mask.device != problem.query.device()) {
    fail<DeviceMismatch>(kOp, "the block mask is on ", mask.device, ", and query is on ",
                         problem.query.device());
  }
  if (!broadcasts_to(mask.shape, scores) || mask.shape.range(2, 4) != scores.range(2, 4)) {
    fail<ShapeMismatch>(kOp, "the block mask was made for ", mask.shape,
                        ", and the batch, heads, queries and keys are ", scores);
  }
  for (size_t i = 0; i < mask.versions.size(); ++i) {
    if (mask.trace.loads[i].tensor.storage()->version() == mask.versions[i]) continue;
    fail<InvalidArgument>(kOp, "a tensor that the block mask reads has been changed in place; ",
                          "call create_block_mask again, or pass the function itself");
  }
}

/// Whether what was found for a block mask holds for this call.
bool is_ready(const detail::BlockMaskState& mask, const Problem& problem) {
  if (!mask.classified || problem.masking.q_offset.defined()) return false;
  if (!mask.classified->function) return true;
  std::vector<Expr> roots = {mask.trace.value};
  for (const Load& load : mask.trace.loads)
    roots.insert(roots.end(), load.indices.begin(), load.indices.end());
  bool holds = true;
  for_each_node(roots, [&, scores = problem.scores()](const ExprNode& node) {
    const int axis = Trace::axis_of(node);
    holds &= axis < 0 || mask.shape[axis] == scores[axis];
  });
  return holds;
}

FusedAttentionForward run(const FusedAttentionInputs& inputs, const Generator& generator,
                          const Request& request) {
  const auto& [query, key, value, score_mod, mask_mod, options] = inputs;
  const Shape scores =
      check_operands(kOp, query, key, value, options.enable_gqa, options.dropout_p);
  if (query.ndim() != 4 || key.ndim() != 4 || value.ndim() != 4) {
    fail<ShapeMismatch>(kOp, "query is ", query.shape(), ", key is ", key.shape(), ", value is ",
                        value.shape(), "; they must be [batch, heads, length, width]");
  }
  check_sizes(kOp, scores);
  Call call{make_problem(kOp, query, key, value, scores, options.scale, options.dropout_p,
                         options.dropout_seed, generator),
            nullptr, nullptr, request};
  Problem& problem = call.problem;
  if (request.known.output.defined()) check_saved(problem, request.known, {});
  Masking& masking = problem.masking;
  masking.kv_start = per_sequence("kv_start", options.kv_start, problem);
  masking.kv_length = per_sequence("kv_length", options.kv_length, problem);
  masking.q_offset = per_sequence("q_offset", options.q_offset, problem);
  const bool has_offset = masking.q_offset.defined();

  const Trace score = score_mod ? trace(kOp, score_mod) : Trace{Expr::operand(0)};
  const BlockMask* block_mask = std::get_if<BlockMask>(&mask_mod);
  Trace mask{true};
  if (block_mask != nullptr) {
    check_block_mask(block_mask->state(), problem);
    mask = block_mask->state().trace;
    masking.causal = block_mask->state().causal;
  } else if (const auto& function = std::get<MaskMod>(mask_mod)) {
    mask = trace(kOp, function);
    masking.causal = take_causal(mask);
  }
  if (scores.numel() == 0) {
    const auto [output, lse] = attend_to_nothing(problem, score.tensors());
    return {{output, no_statistics(problem)}, request.with_lse ? lse : Tensor()};
  }

  const ExprNode& root = score.value.node();
  if (root.kind != ExprNode::Kind::Operand || root.operand != 0) {
    call.score_mod =
        std::make_shared<const Analysis>(kOp, score, scores, compute_type(query.dtype()),
                                         query.device(), has_offset, kMostScoreInputs);
  }
  if (block_mask != nullptr && is_ready(block_mask->state(), problem) &&
      dense_chunks(scores, {call.score_mod}).size() == 1) {
    const Masking& classified = *block_mask->state().classified;
    masking.function = classified.function;
    masking.blocks = classified.blocks;
    masking.seen = classified.seen;
  } else {
    call.mask_mod = analyse_mask(mask, problem.grid(), has_offset);
  }
  const std::vector<Chunk> chunks = dense_chunks(scores, {call.score_mod, call.mask_mod});
  if (chunks.size() > 1) return call.run_in(chunks);
  // A length that takes several chunks must find its kernels compiled.
  const bool divides = is_dense(call.score_mod) || is_dense(call.mask_mod);
  return call.run(problem, divides ? std::optional<int64_t>(0) : std::nullopt);
}

FusedAttentionForward run_step(const FusedAttentionInputs& inputs, const Request& request) {
  if (inputs.options.dropout_p > 0 && !inputs.options.dropout_seed.defined())
    fail<InvalidArgument>(kOp, "its steps need a dropout_seed for dropout");
  return run(inputs, default_generator(), request);
}

}  // namespace
}  // namespace attention

const Shape& BlockMask::shape() const { return state_->shape; }
Device BlockMask::device() const { return state_->device; }

BlockMask create_block_mask(const MaskMod& mask_mod, std::optional<int64_t> batch,
                            std::optional<int64_t> heads, int64_t q_length, int64_t kv_length,
                            Device device) {
  using namespace attention;
  constexpr const char* kCreate = "create_block_mask";
  if (!mask_mod) fail<InvalidArgument>(kCreate, "mask_mod is empty");
  const Shape shape = {batch.value_or(1), heads.value_or(1), q_length, kv_length};
  check_sizes(kCreate, shape);
  Trace mask = trace(kCreate, mask_mod);
  const bool causal = take_causal(mask);
  detail::BlockMaskState state{shape, device, std::move(mask), causal};
  for (const Load& load : state.trace.loads)
    state.versions.push_back(load.tensor.storage()->version());

  if (std::ranges::min(shape) > 0) {
    Grid grid(kCreate, shape, device);
    const SharedAnalysis analysis = analyse_mask(state.trace, grid, false);
    if (dense_chunks(shape, {analysis}).size() == 1) {
      Masking& masking = state.classified.emplace(Masking{.causal = causal});
      if (analysis != nullptr) bind_mask(*analysis, grid, std::nullopt, {}, masking);
    }
  }
  return BlockMask(std::make_shared<const detail::BlockMaskState>(std::move(state)));
}

Tensor fused_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                       const ScoreMod& score_mod, const std::variant<MaskMod, BlockMask>& mask_mod,
                       const FusedAttentionOptions& options, const Generator& generator) {
  return attention::run({query, key, value, score_mod, mask_mod, options}, generator, {})
      .saved.output;
}

AttentionResult fused_attention_with_lse(const Tensor& query, const Tensor& key,
                                         const Tensor& value, const ScoreMod& score_mod,
                                         const std::variant<MaskMod, BlockMask>& mask_mod,
                                         const FusedAttentionOptions& options,
                                         const Generator& generator) {
  const auto [saved, lse] = attention::run({query, key, value, score_mod, mask_mod, options},
                                           generator, {.with_lse = true});
  return {saved.output, lse};
}

FusedAttentionForward fused_attention_forward(const FusedAttentionInputs& inputs, bool with_lse) {
  const auto guard = no_grad();
  return attention::run_step(inputs, {.with_lse = with_lse, .with_statistics = true});
}

std::vector<Tensor> fused_attention_backward(const FusedAttentionInputs& inputs,
                                             const AttentionSaved& saved,
                                             const AttentionResult& grads,
                                             const std::vector<Tensor>& leaves) {
  using attention::kOp;
  check_defined(kOp, {saved.output, saved.statistics});
  std::vector<autograd::Edge> edges;
  for (const Tensor& leaf : leaves) {
    check_defined(kOp, {leaf});
    if (!leaf.requires_grad()) fail<InvalidArgument>(kOp, "a leaf does not require a gradient");
    edges.push_back(leaf.state().edge);
  }
  // The tape learns how the functions read their tensors, and forward's kernel does not run again.
  const GradMode recording(true);
  const auto [results, lse] =
      attention::run_step(inputs, {.with_lse = grads.lse.defined(),
                                   .known = {saved.output.detach(), saved.statistics.detach()}});
  if (grads.output.defined()) check_alike(kOp, "grad", grads.output, results.output);
  if (grads.lse.defined()) check_alike(kOp, "the gradient of lse", grads.lse, lse);
  const Tensor root =
      autograd::record(kOp, empty({}, {.device = saved.output.device()}), {results.output, lse}, {},
                       [grads](const autograd::Backward&) {
                         return autograd::Gradients{grads.output, grads.lse};
                       });
  if (!root.requires_grad()) return std::vector<Tensor>(leaves.size());
  const auto guard = no_grad();
  return autograd::run_backward({.root = root.state().edge,
                                 .grad = root.detach(),
                                 .add = [](const Tensor& a, const Tensor& b) { return a + b; }},
                                edges);
}

}  // namespace tenfuse
