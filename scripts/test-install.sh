#!/bin/bash
# Installs the package as a user would, from the wheel that `make dist` builds out of the sdist and
# from a git URL, each into a clean virtual environment. Then it deletes the checkout with its
# dependencies, and runs what was installed. It tests the last commit.
# DATA is a folder of Fashion-MNIST's files.
set -euo pipefail

root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
python=${PYTHON:-python3}
data=${DATA:-/usr/share/datasets/fashion-mnist}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH LD_LIBRARY_PATH
cd "$work"

git clone --quiet "$root" checkout
cp checkout/examples/train.py .
if [ -d "$root/.deps" ]; then cp -r "$root/.deps" deps; fi
export SKBUILD_CMAKE_DEFINE="TENFUSE_DEPS_PREFIX=$work/deps"
if command -v ccache >/dev/null; then
  # With the build inside the source tree and relative paths, the second build finds the first's
  # objects.
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1
  export SKBUILD_BUILD_DIR=build/wheel TMPDIR=$work
fi

for source in wheel url; do "$python" -m venv "$source"; done
checkout/scripts/dist.sh dist
wheel/bin/pip install --quiet dist/tenfuse-*.whl
url/bin/pip install --quiet "git+file://$work/checkout"
rm -rf checkout deps

bytes=$(cat dist/tenfuse-*.whl | wc -c)
echo "the wheel has $bytes bytes"
[ "$bytes" -lt 10000000 ]

for source in wheel url; do
  echo "installed from the $source:"
  "$source/bin/python" train.py
  "$source/bin/tenfuse" train --data "$data" --device cpu --epochs 1 --hidden 64 --json |
    "$source/bin/python" -c '
import importlib.metadata, json, sys

accuracy = json.load(sys.stdin)["test_accuracy"]
print("tenfuse train: test accuracy", accuracy)
assert accuracy > 0.8
files = {str(path) for path in importlib.metadata.files("tenfuse")}
assert {"tenfuse/py.typed", "tenfuse/_core.pyi"} <= files
licensed = {path.split("/")[2] for path in files if path.startswith("tenfuse/licenses/")}
assert licensed == {
    "LICENSE", "cli11", "dlpack", "libhwy", "miniz", "nanobind", "nlohmann_json", "robin-map",
    "webgpu-headers", "wgpu-native",
}, licensed
installed = {each.name for each in importlib.metadata.distributions()}
assert installed - {"pip", "setuptools"} == {"tenfuse", "numpy"}, installed'
done
