#!/usr/bin/env bash
# Installs what the named jobs lack, and says what that is: Debian packages, and for `python` and
# `format` a group of pyproject.toml's in .venv. CMake fetches the C++ headers itself.
set -euo pipefail
cd "$(dirname "$0")/.."

packages_for() {
  case $1 in
    build) echo g++ ccache cmake ninja-build zlib1g-dev ca-certificates ;;
    data) echo dataset-fashion-mnist ;;
    test) echo libgtest-dev libgmock-dev libvulkan1 mesa-vulkan-drivers pkg-config \
               libopenmpi-dev openmpi-bin ;;
    python | wheel) echo python3-dev python3-venv ;;
    clang) echo clang libclang-rt-dev llvm ;;
    format) echo clang-format git python3-venv ;;
    lint) echo clang-tidy ;;
    arm) echo g++-aarch64-linux-gnu qemu-user googletest ;;
    *) echo "setup.sh: no job $1; see packages_for" >&2; return 2 ;;
  esac
}

install_debian_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not a Debian system. If the next step fails, install your system's like of: $*"
    return
  fi
  local missing=() package sudo=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing Debian packages: ${missing[*]}"
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# install_python_group GROUP WHAT
install_python_group() {
  local installed=.venv/$1.installed
  cmp -s pyproject.toml "$installed" && return
  echo "Installing into .venv $2"
  grep "^$1 = " pyproject.toml
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  .venv/bin/pip install --quiet 'pip>=25.1'
  .venv/bin/pip install --quiet --no-compile --group "$1"
  cp pyproject.toml "$installed"
}

packages=$(for job; do packages_for "$job" || exit; done)
# shellcheck disable=SC2086  # one word per package
install_debian_packages $packages
for job; do
  case $job in
    format) install_python_group lint "the linters:" ;;
    python) install_python_group test \
      "the tests' peers (about 6 GB, most of it PyTorch's CUDA, which docs/building.md can spare you):" ;;
  esac
done
