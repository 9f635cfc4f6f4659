#!/usr/bin/env bash
# lint.sh BUILD_FOLDER JOBS: run by `make lint`, after the build that it reads.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$1
jobs=$2

git ls-files -z '*.cpp' '*.hpp' '*.cuh' | xargs -0 clang-format --dry-run --Werror
.venv/bin/ruff check
.venv/bin/ruff format --check
.venv/bin/mypy
.venv/bin/python scripts/tidy.py "$build" --jobs "$jobs"
