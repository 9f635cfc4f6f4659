#!/usr/bin/env bash
# sample.sh EVERY JOBS COMMAND...: runs one in EVERY of a GoogleTest program's tests, in JOBS
# processes. TENFUSE_TEST_SEED says which. With no seed, or with TENFUSE_TEST_FULL=1, it runs all.
set -euo pipefail
every=$1
jobs=$2
shift 2
[[ ${TENFUSE_TEST_SEED-} && ${TENFUSE_TEST_FULL-} != 1 ]] || every=1

first=$((${TENFUSE_TEST_SEED:-0} % every * jobs))
export GTEST_TOTAL_SHARDS=$((every * jobs))
# CTest reads a skip from the exit status, which xargs would not pass on.
((jobs > 1)) || GTEST_SHARD_INDEX=$first exec "$@"
seq $first $((first + jobs - 1)) | xargs -P "$jobs" -I {} env GTEST_SHARD_INDEX={} "$@"
