#!/usr/bin/env bash
# Usage: require.sh NEED...
# Makes sure that the system has each need, and installs what it lacks with apt-get where that is possible.
set -euo pipefail

python=${PYTHON:-python3}
cxx=${CXX:-c++}
missing=()

compiles() { printf '%s\n' "$1" | $cxx -std=c++20 -E -x c++ - -o /dev/null; }
has_command() { command -v "$1"; }
has_system_command() { PATH=$PATH:/usr/sbin:/sbin command -v "$1"; }
has_libfuzzer() {
  echo 'extern "C" int LLVMFuzzerTestOneInput() { return 0; }' | clang++ -fsanitize=fuzzer -x c++ - -o /dev/null
}
has_python_headers() {
  "$python" -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
}

# Usage: check PACKAGE COMMAND...
check() { "${@:2}" >/dev/null 2>&1 || missing+=("$1"); }

find_missing() {
  missing=()
  for need in "$@"; do
    case $need in
      compiler) check g++ compiles '#include <span>' ;;
      python)
        check python3-venv "$python" -c 'import ensurepip'
        check python3-dev has_python_headers
        ;;
      gtest) check libgtest-dev compiles '#include <gtest/gtest.h>' ;;
      ccache | git | clang-format | clang-tidy) check "$need" has_command "$need" ;;
      chromium)
        check chromium has_command chromium
        check fonts-dejavu-core test -d /usr/share/fonts/truetype/dejavu
        ;;
      libfuzzer)
        check clang has_command clang++
        check libclang-rt-dev has_libfuzzer
        ;;
      mpi)
        check openmpi-bin has_command mpirun.openmpi
        check libopenmpi-dev mpicxx.openmpi -E -include mpi.h -x c++ /dev/null
        check mpich has_command mpirun.mpich
        check libmpich-dev mpicxx.mpich -E -include mpi.h -x c++ /dev/null
        ;;
      namespaces)
        check iproute2 has_system_command ip
        check nftables has_system_command nft
        ;;
      slurm)
        check slurmctld has_system_command slurmctld
        check slurmd has_system_command slurmd
        check slurm-client has_command sbatch
        check munge has_system_command munged
        ;;
      arm)
        check g++-aarch64-linux-gnu has_command aarch64-linux-gnu-g++
        check qemu-user has_command qemu-aarch64
        check googletest test -d /usr/src/googletest
        ;;
      *)
        echo "require.sh: unknown need '$need'" >&2
        exit 2
        ;;
    esac
  done
}

give_up() {
  echo "$1 Install these Debian packages, or your system's equivalents, and try again: ${missing[*]}" >&2
  exit 1
}

if [[ -n ${PYTHON:-} && $PYTHON != python3 ]] && ! has_command "$PYTHON" >/dev/null; then
  echo "PYTHON=$PYTHON is not a program. Give the path of Python 3.11 or later." >&2
  exit 1
fi

find_missing "$@"
((${#missing[@]} > 0)) || exit 0

has_command apt-get >/dev/null || give_up "Some tools are missing, and this system has no apt-get."
apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
if ((EUID != 0)); then
  sudo -n true 2>/dev/null || give_up "Some tools are missing, and installing them needs root."
  apt=(sudo -n "${apt[@]}")
fi

echo "Installing ${missing[*]}" >&2
# One unreachable source fails the update, though the others may have all that is needed.
"${apt[@]}" update || true
"${apt[@]}" install -y --no-install-recommends "${missing[@]}" || give_up "apt-get failed."

find_missing "$@"
((${#missing[@]} == 0)) || give_up "Some tools still do not work with CXX=$cxx and PYTHON=$python."
