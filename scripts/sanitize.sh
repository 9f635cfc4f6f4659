#!/usr/bin/env bash
# sanitize.sh [CMAKE_FLAG...]: builds everything under ASan with UBSan, then under TSan, and runs the
# tests. The first build is clang's and the second g++'s, and a warning fails either.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/sanitizer-options.sh
# PyTorch, the Vulkan driver and wgpu-native order their threads in ways that TSan cannot see.
TSAN_OPTIONS+=:ignore_noninstrumented_modules=1

for preset in asan tsan; do
  cmake --preset $preset -DTENFUSE_BUILD_TESTS=ON -DTENFUSE_BUILD_PYTHON=ON \
    -DPython_EXECUTABLE="$PWD/.venv/bin/python" -DTENFUSE_WARNINGS_AS_ERRORS=ON "$@"
  cmake --build build/$preset --parallel "$jobs"
  "${fixed_addresses[@]}" ctest --test-dir build/$preset --output-on-failure --parallel "$jobs" \
    --timeout 7200
done
