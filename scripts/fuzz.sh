#!/usr/bin/env bash
# fuzz.sh BUILD_FOLDER SECONDS [NAME...]: run by `make fuzz`. Runs each fuzzer in turn, and stops at
# the first finding. Inputs, logs and findings stay in BUILD_FOLDER/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$1
seconds=$2
shift 2
(($#)) || set -- safetensors index npy npz idx gguf einsum

"${PYTHON:-.venv/bin/python}" tests/fuzz/seeds.py "$build/fuzz"
TIMEFORMAT='%0U s user, %0S s system'
for name; do
  log=$build/fuzz/$name.log
  time {
    "$build/bin/${name}_fuzz" "$build/fuzz/$name" -max_total_time="$seconds" -max_len=2048 \
      -timeout=120 -malloc_limit_mb=64 -print_final_stats=1 \
      -artifact_prefix="$build/fuzz/$name-" 2>"$log" || { tail -n 60 "$log"; exit 1; }
    printf '%s: %s inputs, ' "$name" "$(awk '/number_of_executed_units/ { print $2 }' "$log")"
  }
done
