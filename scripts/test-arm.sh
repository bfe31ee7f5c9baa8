#!/usr/bin/env bash
# Builds the kernels' tests for arm64 and runs them under emulation, so that NEON is tested on x86-64 too.
set -euo pipefail
cd "$(dirname "$0")/.."

out=build/arm
gtest=/usr/src/googletest/googletest
cxx=(aarch64-linux-gnu-g++ -std=c++20 -isystem "$gtest/include")
mkdir -p "$out"

"${cxx[@]}" -I "$gtest" -c "$gtest/src/gtest-all.cc" -o "$out/gtest.o"
"${cxx[@]}" -O3 -Wall -Wextra -Wshadow -ffp-contract=off -Isrc -Itests/cpp -pthread \
  src/instep/collective/kernels/*.cpp src/instep/journal/element.cpp tests/cpp/collective/kernels_test.cpp \
  "$gtest/src/gtest_main.cc" "$out/gtest.o" -o "$out/kernels_test"
qemu-aarch64 -L /usr/aarch64-linux-gnu "$out/kernels_test" --gtest_brief=1
