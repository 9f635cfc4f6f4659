#include "cuda/gemm_cases.hpp"

#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <thread>

#include "cuda/runtime/compiler.hpp"
#include "expr/compile.hpp"
#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {

// clang-format off
const cuda::Hardware kA100    {"A100",      80, 108, 163 << 10, 164 << 10, 40 << 20, 0, 1.41e9, 2.04e12};
const cuda::Hardware kL4      {"L4",        89,  58,  99 << 10, 100 << 10, 48 << 20, 0, 2.04e9, 0.30e12};
const cuda::Hardware kRtx4090 {"RTX 4090",  89, 128,  99 << 10, 100 << 10, 72 << 20, 0, 2.52e9, 1.01e12};
const cuda::Hardware kH100    {"H100",      90, 132, 227 << 10, 228 << 10, 50 << 20, 0, 1.98e9, 3.35e12};
const cuda::Hardware kRtx5090 {"RTX 5090", 120, 170,  99 << 10, 100 << 10, 96 << 20, 0, 2.41e9, 1.79e12};
// clang-format on

namespace {

enum class Form : uint8_t { Row, Column, Matrix, Transposed, Position, OverRows, OverColumns };

struct SlotCase {
  Form form;
  /// Defaults to the dtype of a layer around the GEMM.
  std::optional<DType> dtype{};
  ReduceOp op = ReduceOp::Sum;
};

struct Slots {
  std::vector<SlotCase> operands, outputs;
};

Slots slots_of(EpilogueCase epilogue) {
  using enum Form;
  switch (epilogue) {
    case EpilogueCase::Bare:
      return {{}, {{Matrix}}};
    case EpilogueCase::Layer:
      return {{{Row}}, {{Matrix}, {Matrix}}};
    case EpilogueCase::Gradient:
      return {{{Matrix}}, {{Matrix}, {OverRows}}};
    case EpilogueCase::Gate:
      return {{{Matrix}, {Matrix}}, {{Matrix}, {Matrix}, {Matrix}}};
    case EpilogueCase::Inference:
      return {{{Row}, {Column}}, {{Matrix}}};
    case EpilogueCase::Statistics:
      return {{{Row}},
              {{Matrix},
               {OverColumns, DType::Float32},
               {OverColumns, DType::Float32, ReduceOp::LogSumExp},
               {OverRows, DType::Float32, ReduceOp::Max}}};
    case EpilogueCase::Mixed:
      break;
  }
  return {{{Column, DType::Float32}, {Transposed}, {Matrix, DType::Int8}, {Position}},
          {{Matrix, DType::Float32}, {Transposed}, {Matrix, DType::Int8}}};
}

// `x[0]` is the accumulator. The values are Exprs or reference arrays.
template <class Value>
std::vector<Value> evaluate(EpilogueCase epilogue, const std::vector<Value>& x) {
  switch (epilogue) {
    case EpilogueCase::Bare:
      return {x[0]};
    case EpilogueCase::Layer:
      return {unary(UnaryOp::Gelu, x[0] + x[1]), x[0] + x[1]};
    case EpilogueCase::Gradient: {
      const Value gradient = x[0] * unary(UnaryOp::GeluSlope, x[1]);
      return {gradient, gradient};
    }
    case EpilogueCase::Gate: {
      const Value gate = unary(UnaryOp::Silu, x[1]);
      return {x[0] * x[2] * unary(UnaryOp::SiluSlope, x[1]), x[0] * gate, gate * x[2]};
    }
    case EpilogueCase::Inference:
      return {unary(UnaryOp::Silu, x[0] * x[2] + x[1])};
    case EpilogueCase::Statistics:
      return std::vector<Value>(4, x[0] + x[1]);
    case EpilogueCase::Mixed:
      break;
  }
  return {x[0] * x[1] + x[4] + x[3], x[0] * x[2], abs(x[3])};
}

DType layer_dtype(DType dtype) {
  if (is_integer(dtype)) return DType::Float32;
  return itemsize(dtype) == 1 ? DType::BFloat16 : dtype;
}

Shape matrix_shape(Shape batch, int64_t rows, int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

Shape shape_of(Form form, const GemmCase& gemm) {
  if (form == Form::Row || form == Form::OverRows) return {gemm.n};
  return matrix_shape(gemm.batch, gemm.m,
                      form == Form::Column || form == Form::OverColumns ? 1 : gemm.n);
}

Layout layout_of(Form form) {
  return form == Form::Transposed ? Layout::Transposed : Layout::Dense;
}

View broadcast_view(const Tensor& tensor, const Shape& shape) {
  return {tensor.storage().get(), tensor.byte_offset(), tensor.dtype(), shape,
          broadcast_to(tensor, shape).strides()};
}

class Values {
 public:
  Values(Device device, bool exact) : device_(device), exact_(exact) {}

  Tensor operator()(const Shape& shape, DType dtype, Layout layout) {
    Array values(shape, dtype);
    const int64_t steps = exact_ ? 4 : 1000;
    const auto unit = static_cast<double>(is_floating(dtype) ? steps : 1);
    for (double& value : values.values) {
      const int64_t draw = random_.below(2 * steps + 1) - (dtype == DType::UInt8 ? 0 : steps);
      value = static_cast<double>(draw) / unit;
    }
    return place(values, dtype, device_, layout);
  }

 private:
  Inputs random_;
  Device device_;
  bool exact_;
};

}  // namespace

std::ostream& operator<<(std::ostream& stream, const GemmCase& gemm) {
  return stream << gemm.dtype << ' ' << name(gemm.layout) << ' ' << gemm.batch << ' ' << gemm.m
                << 'x' << gemm.n << 'x' << gemm.k << ", epilogue "
                << static_cast<int>(gemm.epilogue);
}

cuda::GemmProblem problem_of(const GemmCase& gemm) {
  const GemmInstance small({gemm.dtype, gemm.layout, gemm.epilogue}, {});
  cuda::GemmProblem problem = cuda::describe(small.desc());
  problem.m = gemm.m;
  problem.n = gemm.n;
  problem.k = gemm.k;
  problem.a_pitch_alignment =
      cuda::pitch_alignment((problem.a.k_major ? gemm.k : gemm.m) * itemsize(gemm.dtype));
  problem.b_pitch_alignment =
      cuda::pitch_alignment((problem.b.k_major ? gemm.k : gemm.n) * itemsize(gemm.dtype));
  problem.batch = gemm.batch.numel();
  problem.batch_axes = static_cast<int>(gemm.batch.size());
  return problem;
}

GemmInstance::GemmInstance(const GemmCase& gemm, Device device) : case_(gemm) {
  Values draw(device, gemm.exact);
  const bool a_by_rows = gemm.layout == LayoutSku::Rrr || gemm.layout == LayoutSku::Rcr;
  const bool b_by_rows = gemm.layout == LayoutSku::Rrr || gemm.layout == LayoutSku::Crr;
  const Shape b_batch = gemm.batch.range(gemm.batch.empty() ? 0 : 1, gemm.batch.size());
  const auto operand = [&](const Shape& batch, int64_t rows, int64_t columns, bool by_rows) {
    if (!by_rows) std::swap(rows, columns);
    const Tensor lines = draw(matrix_shape(batch, rows, columns), gemm.dtype, gemm.strides);
    return by_rows ? lines : matrix_transpose(lines);
  };
  a_ = operand(gemm.batch, gemm.m, gemm.k, a_by_rows);
  b_ = operand(b_batch, gemm.k, gemm.n, b_by_rows);

  const DType usual = layer_dtype(gemm.dtype);
  const Slots slots = slots_of(gemm.epilogue);
  std::vector<OperandType> types = {{OperandType::Kind::Accumulator, compute_type(gemm.dtype)}};
  std::vector<Expr> arguments = {Expr::operand(0)};
  for (const auto& [form, dtype, op] : slots.operands) {
    operands_.push_back(draw(shape_of(form, gemm), dtype.value_or(usual), layout_of(form)));
    arguments.push_back(Expr::operand(static_cast<int>(types.size())));
    types.push_back(form == Form::Position
                        ? OperandType{OperandType::Kind::Position, DType::Int64}
                        : OperandType{OperandType::Kind::Tensor, dtype.value_or(usual)});
  }
  Results results;
  for (const Expr& value : evaluate(gemm.epilogue, arguments)) {
    const auto [form, dtype, op] = slots.outputs[results.size()];
    const ReduceAxis axis = form == Form::OverRows      ? ReduceAxis::Rows
                            : form == Form::OverColumns ? ReduceAxis::Columns
                                                        : ReduceAxis::None;
    results.push_back({value, dtype.value_or(usual), axis, op});
    outputs_.push_back(draw(shape_of(form, gemm), dtype.value_or(usual), layout_of(form)));
  }
  program_ = compile(results, types);

  const Shape shape = shape_of(Form::Matrix, gemm);
  for (const ProgramArgument& input : program_->inputs()) {
    input_views_.push_back(
        input.source == InputSource::Accumulator
            ? View{nullptr, 0, input.dtype, shape, Strides::filled(shape.size(), 0)}
            : broadcast_view(operands_[input.operand - 1], shape));
  }
  for (const Tensor& output : outputs_) output_views_.push_back(broadcast_view(output, shape));
}

GemmDesc GemmInstance::desc() const {
  return {.program = program_.value(),
          .a = broadcast_view(a_, a_.shape()),
          .b = broadcast_view(b_, matrix_shape(case_.batch, case_.k, case_.n)),
          .inputs = input_views_,
          .outputs = output_views_,
          .preference = {.allow_tf32 = true}};
}

void GemmInstance::poison_outputs() {
  for (const Tensor& output : outputs_) {
    const std::vector<uint8_t> ones(output.storage()->bytes(), 0xff);
    backend_for(output.device()).upload(ones.data(), *output.storage(), 0, std::ssize(ones));
  }
}

AssertionResult GemmInstance::outputs_are_right() {
  const Slots slots = slots_of(case_.epilogue);
  if (expected_.empty()) {
    std::vector<Array> arguments = {reference::matmul(host(a_), host(b_))};
    arguments[0].dtype = layer_dtype(case_.dtype);
    if (case_.exact) std::ranges::fill(arguments[0].errors, 0);
    for (size_t slot = 0; slot < operands_.size(); ++slot) {
      Array& operand = arguments.emplace_back(host(operands_[slot]));
      if (slots.operands[slot].form != Form::Position) continue;
      std::ranges::copy(reference::offsets(operand.shape, operands_[slot].strides()),
                        operand.values.begin());
    }
    expected_ = evaluate(case_.epilogue, arguments);
    for (size_t slot = 0; slot < outputs_.size(); ++slot) {
      const auto [form, dtype, op] = slots.outputs[slot];
      if (form == Form::OverRows) expected_[slot] = reduce(op, expected_[slot], {0});
      if (form == Form::OverColumns) expected_[slot] = reduce(op, expected_[slot], {1}, true);
    }
  }
  for (size_t slot = 0; slot < outputs_.size(); ++slot) {
    if (AssertionResult result = matches(outputs_[slot], expected_[slot]); !result) {
      return result << " (output " << slot << ")";
    }
  }
  return testing::AssertionSuccess();
}

void expect_compiles_cleanly(const std::string& source, const cuda::Hardware& gpu) {
  const cuda::Cubin cubin = cuda::compile(source, gpu.architecture());
  EXPECT_EQ(cubin.spill_bytes + cubin.stack_bytes, 0) << cubin.log << source;
  EXPECT_THAT(cubin.log, testing::Not(testing::ContainsRegex("warning|Performance Loss")))
      << source;
}

void in_parallel(size_t count, const std::function<void(size_t)>& body) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(std::max(std::thread::hardware_concurrency(), 2U));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (size_t index = next++; index < count; index = next++) body(index);
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace tenfuse::test
