#pragma once

// What the generated `struct Program` is made of. It works on one element, in registers, and leaves
// every load and store to the kernel:
//
//   Program::Inputs inputs;
//   static_for<Program::kInputs>([&]<int kI>(Index<kI>) {
//     get<kI>(inputs) = widen(/* a Program::Input<kI>, from memory or from registers */);
//   });
//   const Program::Outputs outputs = Program::run(inputs, scalars.items);
//   narrow<Program::Output<0>>(get<0>(outputs));
//
// `scalars` points to the words of the host's `pack_scalars`.

#include "common/scalar_ops.cuh"

// An input that has strides but no memory: the kernel supplies the element's offset.
struct Position {
  int64 offset;
};

__forceinline__ int64 widen(Position position) { return position.offset; }

enum class Reduced { None, OverRows, OverColumns };
// As on the host.
enum class ReduceOp { Sum, Max, Min, Prod, LogSumExp };

template <class T, Reduced kOver = Reduced::None, ReduceOp kBy = ReduceOp::Sum>
struct Written {
  using Type = T;
  static constexpr Reduced kReduced = kOver;
  static constexpr ReduceOp kOp = kBy;
};

template <class InputList, int kScalarCount, class OutputList>
struct Signature;

template <class... In, int kScalarCount, class... Out>
struct Signature<List<In...>, kScalarCount, List<Out...>> {
  static constexpr int kInputs = sizeof...(In);
  static constexpr int kScalars = kScalarCount;
  static constexpr int kOutputs = sizeof...(Out);

  // The types in memory.
  template <int kSlot>
  using Input = typename Nth<kSlot, In...>::Type;
  template <int kSlot>
  using Output = typename Nth<kSlot, Out...>::Type::Type;

  template <int kSlot>
  using WrittenAs = typename Nth<kSlot, Out...>::Type;
  template <int kSlot>
  static constexpr Reduced kReduced = WrittenAs<kSlot>::kReduced;
  template <Reduced kOver>
  static constexpr bool kReduces = ((Out::kReduced == kOver) || ...);
  template <template <class> class Each>
  using PerWritten = Tuple<Each<Out>...>;

  // An `Each<T>` for every input or output, where T is its type in memory.
  template <template <class> class Each>
  using PerInput = Tuple<Each<In>...>;
  template <template <class> class Each>
  using PerOutput = Tuple<Each<typename Out::Type>...>;

  // One element's values, widened.
  using Inputs = Tuple<Compute<In>...>;
  using Outputs = Tuple<Compute<typename Out::Type>...>;
  using Scalars = Array<uint64, kScalars>;
};
