#!/usr/bin/env bash
# Installs what the named jobs lack, and says what that is: Debian packages, and for `python` the
# packages of pyproject.toml's dev group in .venv. CMake fetches the C++ headers itself.
set -euo pipefail
cd "$(dirname "$0")/.."

packages_for() {
  case $1 in
    build) echo g++ cmake ninja-build zlib1g-dev ca-certificates ;;
    data) echo dataset-fashion-mnist ;;
    test) echo libgtest-dev libgmock-dev libvulkan1 mesa-vulkan-drivers pkg-config \
               libopenmpi-dev openmpi-bin ;;
    python | wheel) echo python3-dev python3-venv ;;
    clang) echo clang libclang-rt-dev llvm ;;
    lint) echo clang-format clang-tidy git ;;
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

install_python_packages() {
  local installed=.venv/pyproject.installed
  cmp -s pyproject.toml $installed && return
  echo "Installing Python packages into .venv (about 6 GB, nearly all PyTorch, the tests' peer):"
  grep '^dev = ' pyproject.toml
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  .venv/bin/pip install --quiet 'pip>=25.1'
  .venv/bin/pip install --quiet --no-compile --group dev
  cp pyproject.toml $installed
}

packages=$(for job; do packages_for "$job" || exit; done)
# shellcheck disable=SC2086  # one word per package
install_debian_packages $packages
if [[ " $* " == *" python "* ]]; then install_python_packages; fi
