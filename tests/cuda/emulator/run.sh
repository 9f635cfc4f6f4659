#!/usr/bin/env bash
# run COMMAND...: runs it with the emulator as "cuda", which the tests then require.
set -euo pipefail
folder=$(cd "$(dirname "$0")" && pwd)
export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export TENFUSE_TEST_DEVICES=${TENFUSE_TEST_DEVICES:-cuda}
# The backend's cache holds only sources here, and would keep them past a change to the emulator.
TENFUSE_CACHE_DIR=$(mktemp -d)
export TENFUSE_CACHE_DIR
trap 'rm -rf "$TENFUSE_CACHE_DIR"' EXIT
"$@"
