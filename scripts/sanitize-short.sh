#!/usr/bin/env bash
# sanitize-short.sh BUILD_FOLDER: the part of `make sanitize` that CI runs. Only the library is built
# again: unoptimised, a layer at a time, and for the CPU alone. The loader puts it in the place of the
# ordinary one, under the test programs of BUILD_FOLDER.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/sanitizer-options.sh
programs=$1/bin
export TENFUSE_TEST_DEVICES=cpu
unset TENFUSE_TEST_FULL
# Or the folder's name in the debug information would keep clones from sharing objects.
export CCACHE_NOHASHDIR=1

# build NAME SANITIZERS
build() {
  cmake -S . -B "build/$1-short" -G Ninja -DCMAKE_CXX_COMPILER=g++ -DCMAKE_BUILD_TYPE=Debug \
    -DCMAKE_CXX_FLAGS_DEBUG="-g1 -Wno-subobject-linkage" -DTENFUSE_SANITIZE="$2" \
    -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 -DTENFUSE_PRECOMPILE_HEADERS=ON \
    -DTENFUSE_BUILD_GPU=OFF -DTENFUSE_BUILD_CLI=OFF -DTENFUSE_DEPS_PREFIX="$PWD/.deps"
  cmake --build "build/$1-short" --parallel "$jobs" --target tenfuse
  preload=$(g++ -print-file-name="lib$1.so"):libstdc++.so.6:$PWD/build/$1-short/lib/libtenfuse.so
}

# run SUITE FILTER EVERY: one in EVERY of the tests that match, on all cores.
run() {
  scripts/sample.sh "$3" "$jobs" "${fixed_addresses[@]}" env LD_PRELOAD="$preload" \
    "$programs/$1_test" --gtest_brief=1 --gtest_filter="$2"
}

build asan address,undefined
for suite in core expr autograd backend ops nn io; do run $suite '-*Deep*' 1; done
run conformance '-*Long*:*Large*:*Total*' 3

build tsan thread
run autograd '*Thread*' 1
run conformance '*Thread*:Determinism*float32' 1
