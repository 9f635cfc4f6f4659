#!/usr/bin/env bash
# Compiles Hopper's kernels with the oldest NVRTC that the library accepts. Older compilers serialize
# `wgmma` more readily, and the tests fail on that warning (C7510, C7515).
set -euo pipefail
cd "$(dirname "$0")/.."

build=${1:-build/release}
wheel=build/oldest-nvrtc
libraries=$PWD/$wheel/nvidia/cuda_nvrtc/lib

[[ -d $libraries ]] ||
  .venv/bin/pip install --quiet --no-deps --target $wheel 'nvidia-cuda-nvrtc-cu12==12.1.*'
# The library tries the newest name first, and so would find a toolkit's NVRTC.
ln -sf libnvrtc.so.12 "$libraries/libnvrtc.so.13"

TENFUSE_TEST_OLDEST_NVRTC=1 TENFUSE_TEST_NEEDS_NVRTC=1 LD_LIBRARY_PATH=$libraries \
  "$build/bin/cuda_test" --gtest_brief=1 --gtest_filter='*OldestNvrtc*:StreamingCompile.*'
