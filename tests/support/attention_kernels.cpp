#include "support/attention_kernels.hpp"

#include <algorithm>
#include <cmath>
#include <memory>

#include "expr/compile.hpp"
#include "support/formats.hpp"
#include "support/line_kernels.hpp"
#include "tenfuse/attention_descriptors.hpp"
#include "tenfuse/backend.hpp"
#include "tenfuse/ops/elementwise.hpp"

namespace tenfuse::test {
namespace {

using Mask = AttentionCase::Mask;

constexpr double kCap = 4;
constexpr double kSlope = 1.0 / 64;
constexpr double kKeepScale = 1.25;

/// A case's tensors on the host, already rounded to their dtypes.
struct Operands {
  explicit Operands(const AttentionCase& given);

  int64_t key_index(int64_t batch, int64_t head, int64_t j) const {
    return (batch * problem.groups + head / (problem.heads / problem.groups)) * problem.keys + j;
  }
  /// Calls `visit(batch, head, i, row)` for each query.
  template <class Visit>
  void for_each_query(const Visit& visit) const {
    for (int64_t row = 0; row < problem.batch * problem.heads * problem.queries; ++row) {
      const int64_t plane = row / problem.queries;
      visit(plane / problem.heads, plane % problem.heads, row % problem.queries, row);
    }
  }

  bool mask_allows(int64_t head, int64_t i, int64_t j) const {
    if (problem.mask == Mask::None) return true;
    if (i == 3 || j == 5) return false;
    const int64_t diagonal = (i / kAttentionBlock + j / kAttentionBlock + head) % 3;
    return diagonal == 0 ? (i + 2 * j) % 5 != 0 : diagonal == 1;
  }
  bool is_in_reach(int64_t batch, int64_t i, int64_t j) const {
    const auto number = [&](const std::vector<double>& numbers, int64_t otherwise) {
      return numbers.empty() ? otherwise : static_cast<int64_t>(numbers[batch]);
    };
    const int64_t start = number(problem.kv_start, 0);
    return j >= start && j < start + number(problem.kv_length, problem.keys) &&
           (!problem.causal || j <= i + number(problem.q_offset, 0));
  }
  Array block_classes() const;

  const AttentionCase& problem;
  Shape scores;
  double scale;
  Array query, key, value, grad, grad_lse, bias, keep, mask, seen;
};

Operands::Operands(const AttentionCase& given)
    : problem(given),
      scores{given.batch, given.heads, given.queries, given.keys},
      scale(1 / std::sqrt(static_cast<double>(given.width))),
      mask(scores, DType::Bool),
      seen({given.batch, given.groups, given.keys}, DType::Bool) {
  Inputs inputs(problem.dtype);
  const auto draw = [&](int64_t heads, int64_t length, int64_t width, double deviation) {
    return host(inputs.normal({problem.batch, heads, length, width},
                              {.layout = problem.layout, .scale = deviation}));
  };
  query = draw(problem.heads, problem.queries, problem.width, problem.deviation);
  key = draw(problem.groups, problem.keys, problem.width, problem.deviation);
  value = draw(problem.groups, problem.keys, problem.value_width, 1);
  // Whole numbers, whose sums are exact.
  grad = draw(problem.heads, problem.queries, problem.value_width, 2);
  for (double& number : grad.values) number = std::round(number);
  grad_lse = host(inputs.normal({scores[0], scores[1], scores[2]}, {.dtype = DType::Float32}));
  if (problem.score_mod) bias = host(inputs.normal(scores));
  if (problem.dropout) keep = host(inputs.uniform(scores, 0, 5, {.dtype = DType::Int32}));

  for_each_query([&](int64_t batch, int64_t head, int64_t i, int64_t row) {
    for (int64_t j = 0; j < problem.keys; ++j) {
      mask.values[row * problem.keys + j] = mask_allows(head, i, j) ? 1 : 0;
      if (mask_allows(head, i, j)) seen.values[key_index(batch, head, j)] = 1;
    }
  });
  for (int64_t index = 0; index < seen.size(); ++index) {
    const int64_t batch = index / problem.keys / problem.groups;
    if (seen.values[index] != 0 && is_in_reach(batch, problem.queries - 1, index % problem.keys)) {
      continue;
    }
    std::fill_n(&key.values[index * problem.width], problem.width, kNaN);
    std::fill_n(&value.values[index * problem.value_width], problem.value_width, kNaN);
  }
}

Array Operands::block_classes() const {
  const auto blocks = [](int64_t length) { return (length - 1) / kAttentionBlock + 1; };
  Array classes({scores[0], scores[1], blocks(scores[2]), blocks(scores[3])}, DType::UInt8);
  std::ranges::fill(classes.values, -1);
  for_each_query([&](int64_t /*batch*/, int64_t head, int64_t i, int64_t row) {
    const int64_t line = row / problem.queries * classes.shape[2] + i / kAttentionBlock;
    for (int64_t j = 0; j < problem.keys; ++j) {
      double& kind = classes.values[line * classes.shape[3] + j / kAttentionBlock];
      const auto alone =
          static_cast<double>(mask_allows(head, i, j) ? BlockClass::Full : BlockClass::Empty);
      kind = kind < 0 || kind == alone ? alone : static_cast<double>(BlockClass::Partial);
    }
  });
  return classes;
}

/// The five results in float64. Each `errors` holds the sum of its terms' sizes.
class Reference {
 public:
  explicit Reference(const Operands& operands)
      : output(operands.grad.shape, DType::Float32),
        statistics({operands.scores[0], operands.scores[1], operands.scores[2], 2}, DType::Float32),
        d_query(operands.query.shape, DType::Float32),
        d_key(operands.key.shape, DType::Float32),
        d_value(operands.value.shape, DType::Float32),
        in_(operands),
        problem_(operands.problem) {
    in_.for_each_query([&](int64_t batch, int64_t head, int64_t i, int64_t row) {
      std::vector<Visible> keys = visible_keys(batch, head, i, row);
      forward(row, keys);
      backward(row, keys);
    });
  }

  Array output, statistics, d_query, d_key, d_value;

 private:
  struct Visible {
    int64_t index;
    double score;
    double slope = 1;
    /// What dropout multiplies the weight by.
    double kept = 1;
    double weight = 0;
  };

  static void add(Array& sums, int64_t row, double factor, double size, const Array& terms,
                  int64_t term_row) {
    const int64_t width = sums.shape[3];
    for (int64_t d = 0; d < width; ++d) {
      const double term = terms.values[term_row * width + d];
      sums.values[row * width + d] += factor * term;
      sums.errors[row * width + d] += std::abs(size * term);
    }
  }

  /// The dot product of two rows, and the sum of its terms' sizes.
  static std::pair<double, double> dot(const Array& a, int64_t row, const Array& b, int64_t other) {
    const int64_t width = a.shape[3];
    std::pair<double, double> sums;
    for (int64_t d = 0; d < width; ++d) {
      const double term = a.values[row * width + d] * b.values[other * width + d];
      sums = {sums.first + term, sums.second + std::abs(term)};
    }
    return sums;
  }

  std::vector<Visible> visible_keys(int64_t batch, int64_t head, int64_t i, int64_t row) const {
    std::vector<Visible> keys;
    for (int64_t j = 0; j < problem_.keys; ++j) {
      if (!in_.is_in_reach(batch, i, j) || !in_.mask_allows(head, i, j)) continue;
      const int64_t index = in_.key_index(batch, head, j), place = row * problem_.keys + j;
      Visible key = {index, in_.scale * dot(in_.query, row, in_.key, index).first};
      if (problem_.score_mod) {
        const double capped = std::tanh(key.score / kCap);
        key.score = kCap * capped + in_.bias.values[place] + kSlope * static_cast<double>(j - i);
        key.slope = 1 - capped * capped;
      }
      if (problem_.dropout) key.kept = in_.keep.values[place] != 0 ? kKeepScale : 0;
      keys.push_back(key);
    }
    return keys;
  }

  void forward(int64_t row, std::vector<Visible>& keys) {
    double largest = -kInf, sum = 0;
    for (const Visible& key : keys) largest = std::max(largest, key.score);
    for (const Visible& key : keys) sum += std::exp(key.score - largest);
    statistics.values[2 * row] = largest;
    statistics.values[2 * row + 1] = statistics.errors[2 * row + 1] = sum;
    statistics.errors[2 * row] = keys.empty() ? 0 : 1 + std::abs(largest);
    for (Visible& key : keys) {
      key.weight = std::exp(key.score - largest) / sum;
      add(output, row, key.weight * key.kept, key.weight * key.kept, in_.value, key.index);
    }
  }

  void backward(int64_t row, const std::vector<Visible>& keys) {
    const double grad_lse = problem_.grad_lse ? in_.grad_lse.values[row] : 0;
    const double delta = dot(in_.grad, row, output, row).first - grad_lse;
    double delta_size = std::abs(grad_lse);
    for (const Visible& key : keys) {
      delta_size += key.weight * key.kept * dot(in_.grad, row, in_.value, key.index).second;
    }
    for (const Visible& key : keys) {
      const auto [d_weight, d_weight_size] = dot(in_.grad, row, in_.value, key.index);
      const double d_score = in_.scale * key.slope * key.weight * (key.kept * d_weight - delta);
      const double size = in_.scale * key.weight * (key.kept * d_weight_size + delta_size);
      add(d_query, row, d_score, size, in_.key, key.index);
      add(d_key, key.index, d_score, size, in_.query, row);
      add(d_value, key.index, key.weight * key.kept, key.weight * key.kept, in_.grad, row);
    }
  }

  const Operands& in_;
  const AttentionCase& problem_;
};

/// Owns what a ScoreProgram points to.
class Function {
 public:
  /// An operand with no storage is the score, and one with an empty storage a position.
  Function(const Results& results, const std::vector<View>& operands) {
    using Kind = OperandType::Kind;
    std::vector<OperandType> types;
    types.reserve(operands.size());
    for (const View& view : operands) {
      types.push_back({view.storage == nullptr      ? Kind::Accumulator
                       : view.storage->bytes() == 0 ? Kind::Position
                                                    : Kind::Tensor,
                       view.dtype});
    }
    const Program program = compile(results, types);
    for (const ProgramArgument& input : program.inputs())
      inputs_.push_back(operands[input.operand]);
    bound = ScoreProgram{program, inputs_};
  }
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;

  std::optional<ScoreProgram> bound;

 private:
  std::vector<View> inputs_;
};

std::vector<Tensor> run(const Operands& in, Device device) {
  const AttentionCase& problem = in.problem;
  std::vector<Tensor> alive;
  const auto put = [&](const Array& values, DType dtype, Layout layout = Layout::Dense) {
    return view_of(alive.emplace_back(place(values, dtype, device, layout)));
  };
  const auto numbers = [&](const std::vector<double>& values, DType dtype) {
    return values.empty() ? View{} : put(Array({problem.batch}, values), dtype);
  };
  std::vector<Tensor> results;
  const auto result = [&](const Shape& shape, DType dtype) {
    const Array stale(shape, std::vector<double>(shape.numel(), kNaN));
    return view_of(results.emplace_back(place(stale, dtype, device)));
  };
  AttentionDesc desc = {
      .query = put(in.query, problem.dtype, problem.layout),
      .key = put(in.key, problem.dtype, problem.layout),
      .value = put(in.value, problem.dtype, problem.layout),
      .scale = in.scale,
      .causal = problem.causal,
      .kv_start = numbers(problem.kv_start, DType::Int32),
      .kv_length = numbers(problem.kv_length, DType::Int64),
      .q_offset = numbers(problem.q_offset, DType::Int64),
      .output = result(in.grad.shape, problem.dtype),
      .statistics = result({in.scores[0], in.scores[1], in.scores[2], 2}, DType::Float32)};

  const auto [first, second, third, fourth] = operands<4>();
  std::optional<Function> score_mod, score_mod_with_slope, mask_mod, keep;
  Storage no_memory(device, nullptr, 0);
  if (problem.score_mod) {
    const std::vector<View> views = {{nullptr, 0, DType::Float32, in.scores, {0, 0, 0, 0}},
                                     put(in.bias, problem.dtype),
                                     {&no_memory, 0, DType::Int64, in.scores, {0, 0, 1, 0}},
                                     {&no_memory, 0, DType::Int64, in.scores, {0, 0, 0, 1}}};
    const Expr capped = tanh(first / kCap);
    const Result score = {kCap * capped + second + kSlope * (fourth - third), DType::Float32};
    desc.score_mod = score_mod.emplace(Results{score}, views).bound;
    score_mod_with_slope.emplace(Results{score, {1 - capped * capped, DType::Float32}}, views);
  }
  if (problem.mask != Mask::None) {
    desc.mask_mod =
        mask_mod.emplace(Results{{first}}, std::vector{put(in.mask, DType::Bool)}).bound;
    desc.seen = put(in.seen, DType::Bool);
    if (problem.mask == Mask::Classed) desc.blocks = put(in.block_classes(), DType::UInt8);
  }
  if (problem.dropout) {
    desc.keep = keep.emplace(Results{{first > 0}}, std::vector{put(in.keep, DType::Int32)}).bound;
    desc.keep_scale = kKeepScale;
  }

  Backend& backend = backend_for(device);
  backend.attention(desc);
  if (problem.score_mod) desc.score_mod = score_mod_with_slope->bound;
  backend.attention_backward(
      {.forward = desc,
       .grad = put(in.grad, problem.dtype, problem.layout),
       .grad_lse = problem.grad_lse ? put(in.grad_lse, DType::Float32) : View{},
       .d_query = result(in.query.shape, problem.dtype),
       .d_key = result(in.key.shape, problem.dtype),
       .d_value = result(in.value.shape, problem.dtype)});
  return results;
}

}  // namespace

std::vector<Tensor> run_attention(const AttentionCase& problem, Device device) {
  return run(Operands(problem), device);
}

AssertionResult attention_matches(const AttentionCase& problem, Device device) {
  const Operands operands(problem);
  const std::vector<Tensor> results = run(operands, device);
  Reference expected(operands);
  const std::array arrays = {&expected.output, &expected.statistics, &expected.d_query,
                             &expected.d_key, &expected.d_value};
  constexpr std::array kNames = {"output", "statistics", "dQ", "dK", "dV"};
  for (size_t index = 0; index < arrays.size(); ++index) {
    // A weight has the error of its score, which is a float32 sum of a few units in size. Weights,
    // their gradients and the saved output may each be rounded once to the tensors' dtype.
    const double relative =
        32 * reference::epsilon(DType::Float32) + reference::epsilon(results[index].dtype());
    for (double& error : arrays[index]->errors) error *= relative;
    if (AssertionResult result = matches(results[index], *arrays[index]); !result) {
      return result << " in " << kNames[index];
    }
  }
  return testing::AssertionSuccess();
}

AssertionResult huge_scores_are_exact(AttentionCase problem, Device device) {
  problem.deviation = 1e6;
  const Operands operands(problem);
  const std::vector<Tensor> results = run(operands, device);
  for (const Tensor& gradient : {results[2], results[3]}) {
    if (!std::ranges::all_of(host(gradient).values, [](double x) { return std::isfinite(x); })) {
      return testing::AssertionFailure() << "dQ or dK is not finite";
    }
  }
  const Reference expected(operands);
  if (AssertionResult result = equals(results[0], expected.output); !result) return result;
  return equals(results[4], expected.d_value) << " in dV";
}

}  // namespace tenfuse::test
