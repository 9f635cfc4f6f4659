#!/usr/bin/env bash
# dist.sh FOLDER: puts an sdist there, and a manylinux wheel that is built from it. The wheel runs on
# systems whose glibc is no older than this one's. It has no MPI plug-in, which would tie it to one MPI.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -m venv "$work/tools"
PATH=$work/tools/bin:$PATH
pip install --quiet 'pip>=25.1'
pip install --quiet --group "$root/pyproject.toml:dist"

python -m build "$root" --outdir "$work" --config-setting cmake.define.TENFUSE_BUILD_MPI=OFF
auditwheel repair "$work"/*.whl --wheel-dir "$1"
mv "$work"/*.tar.gz "$1"
twine check --strict "$1"/tenfuse-*
