#!/usr/bin/env bash
# Cross-compiles for 64-bit Arm, and runs the conformance suite and the CPU kernels' own tests on
# NEON under qemu-user. With --short, it runs a sample of the conformance suite.
set -euo pipefail
cd "$(dirname "$0")/.."

if (($# > 1)) || [[ ${1:---short} != --short ]]; then
  echo "usage: $0 [--short]" >&2
  exit 2
fi

build=build/arm
jobs=$(getconf _NPROCESSORS_ONLN)
export TENFUSE_CPU_ISA=neon TENFUSE_TEST_DEVICES=cpu QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
# Emulation is too slow for the multi-gigabyte cases.
unset TENFUSE_TEST_FULL

# run PROCESSOR PROGRAM FILTER EVERY: one in EVERY of the tests that match, on all cores.
run() {
  scripts/sample.sh "$4" "$jobs" \
    qemu-aarch64 -cpu "$1" "$build/$2" --gtest_brief=1 --gtest_filter="$3"
}

cmake -S tests/cpu/arm -B $build -G Ninja --toolchain "$PWD/cmake/aarch64.cmake" \
  -DTENFUSE_DEPS_PREFIX="$PWD/.deps"

# The Neoverse N1 has the dot-product instructions, and the Cortex-A72 does not.
if (($# == 1)); then
  cmake --build $build --parallel "$jobs" --target short_test
  run neoverse-n1 short_test '-*Long*:*Large*:*Total*' 5
  for processor in neoverse-n1 cortex-a72; do run $processor short_test '*IntegerMatmul*' 1; done
else
  cmake --build $build --parallel "$jobs" --target conformance_test cpu_test
  # qemu-user cannot start a thread in the child of a threaded process.
  run neoverse-n1 conformance_test '-*Fork*' 1
  run neoverse-n1 cpu_test '*Kernel*' 1
  run cortex-a72 conformance_test '*Matmul*int8*' 1
fi
