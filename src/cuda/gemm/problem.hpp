#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "cuda/gemm/windows.hpp"
#include "tenfuse/grouped_gemm_descriptor.hpp"

namespace tenfuse::cuda {

constexpr bool is_float8(DType dtype) { return is_floating(dtype) && itemsize(dtype) == 1; }

/// How a kernel reaches an input or an output.
enum class Access : uint8_t {
  Row,       ///< An input that is the same in every row.
  Column,    ///< An input that is the same in every column.
  Dense,     ///< Rows are contiguous, start and end on 16 bytes, and hold a multiple of 4 elements.
  Strided,   ///< Anything else, an element at a time.
  OverRows,  ///< An output that is reduced to a row.
  OverColumns,  ///< An output that is reduced to a column.
  Accumulator,  ///< The input that the kernel has in its registers.
};

struct Slot {
  Access access = Access::Strided;
  DType dtype = DType::Float32;

  bool operator==(const Slot&) const = default;
};

/// What the choice of a kernel needs to know of a Program and its views.
struct EpilogueShape {
  /// About how many machine instructions an element takes.
  int32_t instructions = 0;
  uint8_t input_count = 0;
  uint8_t output_count = 0;
  /// The inputs, then the outputs.
  std::array<Slot, kMaxInputs + kMaxOutputs> storage{};

  std::span<const Slot> slots() const {
    return std::span(storage).first(input_count + output_count);
  }
  std::span<const Slot> inputs() const { return slots().first(input_count); }
  std::span<const Slot> outputs() const { return slots().last(output_count); }
  int count(Access access) const;

  bool operator==(const EpilogueShape&) const = default;
};

/// How A or B lies in memory. A line runs along the axis whose elements are the closer together.
struct OperandLayout {
  bool k_major = true;
  /// Whether the elements of a line are neighbours.
  bool contiguous = true;
  /// The widest piece, up to 16 bytes, that every line is made of at its natural alignment. A
  /// copied operand's lines are filled up to it with zeros.
  uint8_t copy_bytes = 16;
  /// Whether Hopper's tensor memory accelerator can address it.
  bool mappable = true;

  bool operator==(const OperandLayout&) const = default;
};

inline constexpr int kCacheLineBytes = 128;

/// The power of two, up to a cache line, that divides `pitch_bytes`.
uint8_t pitch_alignment(int64_t pitch_bytes);

/// The operand of an implicit GEMM, whose lines are patches that the kernel finds in the images.
enum class Patches : uint8_t { None, A, B };

/// A GemmDesc without its addresses, strides and scalars: all that decides the kernel.
struct GemmProblem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  /// The product of the batch's sizes.
  int64_t batch = 1;
  int batch_axes = 0;
  DType dtype = DType::Float32;
  OperandLayout a{};
  OperandLayout b{};
  /// Of the steps between lines. They change a kernel's speed, and not its code.
  uint8_t a_pitch_alignment = kCacheLineBytes;
  uint8_t b_pitch_alignment = kCacheLineBytes;
  EpilogueShape epilogue{};
  /// See GemmDesc.
  bool has_live_m = false;
  bool has_live_k = false;
  /// The size of this axis is that of the mean group, rounded up.
  GroupedAxis grouped = GroupedAxis::None;
  Patches patches = Patches::None;
  /// How many patches hold each element of the images, about.
  int32_t overlap = 1;
  /// If B is quantized. Its layout is then that of its bytes.
  std::optional<QuantFormat> format{};
  /// Whether its weights must be those that `dequantize` gives, to the last bit.
  bool exact_weights = false;
  /// Whether the kernel also computes the first GEMM of a GemmPairDesc.
  bool is_pair = false;

  bool operator==(const GemmProblem&) const = default;
};

GemmProblem describe(const GemmDesc& desc);
GemmProblem describe(const GroupedGemmDesc& desc);
GemmProblem describe(const ImplicitGemmDesc& desc, const Windows& windows);

/// Some of A and B.
struct CopiedOperands {
  bool a = false;
  bool b = false;

  bool any() const { return a || b; }
  bool operator==(const CopiedOperands&) const = default;
};

/// The step between the lines of a copied operand (operand_copy.hpp), in bytes.
int64_t copied_pitch(int64_t line_bytes);

/// The problem once those operands have been copied.
GemmProblem with_copied(const GemmProblem& problem, CopiedOperands copied);

/// The size of those copies, if no batch axis is broadcast.
double copied_bytes(const GemmProblem& problem, CopiedOperands copied);

/// The first step of split-K: each split is a batch entry, whose accumulators are stored.
GemmProblem split_k(const GemmProblem& problem, int64_t splits);

/// The second, for the kernel that adds the splits as its A and runs the epilogue.
GemmProblem reduction_of_splits(const GemmProblem& problem);

}  // namespace tenfuse::cuda
