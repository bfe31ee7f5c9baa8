# Each target sets up all that it needs. `make` lists them.

# .venv borrows this Python's torch, if it has one.
PYTHON ?= python3
# Passed on to pytest, the benchmarks or the conformance suite.
ARGS ?=
PRESETS ?= release asan tsan
# How many files of Python tests run at once. One alone often waits out a time limit. 0 suits a debugger.
WORKERS ?= 2
# For each fuzz target.
FUZZ_SECONDS ?= 10

IN_VENV := PATH="$(CURDIR)/.venv/bin:$$PATH"
REQUIRE := PYTHON="$(PYTHON)" scripts/require.sh
PYTEST := python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder
FUZZ_FLAGS = -max_total_time=$(FUZZ_SECONDS) -timeout=60 -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix=build/fuzz/
CXX_FILES = $(sort $(shell find $(wildcard src tests bench examples) -name '*.[ch]pp' -o -name '*.[ch]'))

export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)
# The package, the C++ tests and the packaging test compile the same core. ccache sees that only if all call
# the compiler by one name.
ifeq ($(origin CXX),default)
export CXX := c++
endif
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
endif

.PHONY: help demo test test-cpp test-python test-slow test-slurm soak test-arm conformance bench lint format
.PHONY: test-oldest picture fuzz develop tools build-cpp-tests build-fuzzers
# The recipes use all cores themselves, and tests that time things must run alone.
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-12s %s\n", $$1, $$2}'

demo: develop ## train a real model through an out-of-memory batch and a kill, then show a verdict
	$(IN_VENV) instep demo

test: test-cpp test-python ## the C++ tests and the Python tests

test-cpp: build-cpp-tests ## the C++ tests: optimized, under ASan and UBSan, and under TSan
	@# At once, since they mostly wait out real time limits.
	@export $(IN_VENV); printf '%s\n' $(PRESETS) | xargs -P 0 -I PRESET \
	  sh -c 'log=$$(ctest --preset PRESET -j 2 2>&1); status=$$?; echo "$$log"; exit $$status'

build-cpp-tests:
	@$(REQUIRE) compiler python gtest
	@"$(PYTHON)" scripts/environment.py cmake
	@set -e; export $(IN_VENV); for preset in $(PRESETS); do \
	  echo "Building the C++ tests: $$preset"; \
	  cmake --preset $$preset --log-level=WARNING; \
	  if cmake --build --preset $$preset; then continue; fi; \
	  grep -Eq '^INSTEP_UNITY.*=(ON|TESTS)' build/$$preset/CMakeCache.txt; \
	  echo "Trying again, one file at a time"; \
	  cmake --preset $$preset --log-level=WARNING -DINSTEP_UNITY=OFF; cmake --build --preset $$preset; \
	done

test-python: develop ## the Python tests, such as ARGS="-k mismatch"
	@$(REQUIRE) namespaces || echo "Going on without the tests in network namespaces."
	$(IN_VENV) $(PYTEST) $(ARGS)

test-slow: develop ## the Python tests that `make test` leaves out
	@$(REQUIRE) git chromium
	@$(REQUIRE) namespaces || echo "Going on without the tests in network namespaces."
	@"$(PYTHON)" scripts/environment.py frameworks
	$(IN_VENV) $(PYTEST) -m slow $(ARGS)

test-oldest: ## the Python tests on the oldest supported torch, which is another 3 GB
	@$(REQUIRE) compiler python
	@$(REQUIRE) namespaces || echo "Going on without the tests in network namespaces."
	@"$(PYTHON)" scripts/environment.py oldest
	PATH="$(CURDIR)/build/oldest-torch/bin:$$PATH" $(PYTEST) $(ARGS)

test-slurm: develop ## a Job through sbatch, a signal and requeues, on a real Slurm; needs root
	@$(REQUIRE) namespaces slurm
	$(IN_VENV) python -m pytest -m slurm -rs $(ARGS)

fuzz: develop build-fuzzers ## fuzz the parsers of instep's own formats, such as for FUZZ_SECONDS=600
	@set -e; for name in journal messages; do \
	  export INSTEP_FUZZ_CORPUS=build/fuzz/corpus/$$name; mkdir -p $$INSTEP_FUZZ_CORPUS; \
	  build/fuzz/tests/fuzz/fuzz_$$name $(FUZZ_FLAGS) $$INSTEP_FUZZ_CORPUS; \
	done
	@"$(PYTHON)" scripts/environment.py fuzz
	$(IN_VENV) python tests/fuzz/manifest.py $(FUZZ_FLAGS)

build-fuzzers:
	@$(REQUIRE) compiler python libfuzzer
	@"$(PYTHON)" scripts/environment.py cmake
	@export $(IN_VENV); cmake --preset fuzz --log-level=WARNING && cmake --build --preset fuzz

soak: develop ## 500 kills and stops of real jobs, and a million schedules of each protocol
	@$(REQUIRE) gtest
	@export $(IN_VENV); cmake --preset release --log-level=WARNING && cmake --build --preset release --target step_test
	INSTEP_SCHEDULES=1000000 build/release/tests/cpp/step_test --gtest_brief=1
	$(IN_VENV) PYTHONPATH="$(CURDIR)/tests/python" python -m resuming.soak $(ARGS) 2>build/soak.log \
	  || { tail -40 build/soak.log; exit 1; }

test-arm: ## the NEON kernels, under emulation
	@$(REQUIRE) arm
	scripts/test-arm.sh

conformance: develop ## PyTorch's own distributed tests, on stock Gloo and on instep
	$(IN_VENV) python tests/conformance/run.py $(ARGS)

bench: develop ## measure against Gloo, Open MPI, MPICH, torchrun, torchft, torchdata and SPDL
	@$(REQUIRE) mpi
	@"$(PYTHON)" scripts/environment.py peers || echo "Going on without torchft."
	@"$(PYTHON)" scripts/environment.py loaders
	$(IN_VENV) python bench/run.py $(ARGS)

picture: develop ## make docs/report.png again, from a real run
	@$(REQUIRE) chromium
	$(IN_VENV) scripts/picture.sh

lint: tools ## clang-format, Ruff, mypy and clang-tidy
	@$(REQUIRE) clang-format clang-tidy mpi gtest
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(IN_VENV) python -m ruff format --check
	$(IN_VENV) python -m ruff check
	$(IN_VENV) python -m mypy
	@echo clang-tidy; $(IN_VENV) python scripts/tidy.py $(filter %.cpp,$(CXX_FILES))

format: tools ## lay out all code, and sort imports
	@$(REQUIRE) clang-format
	@clang-format -i $(CXX_FILES)
	$(IN_VENV) python -m ruff check --select I --fix
	$(IN_VENV) python -m ruff format

develop: tools ## install this checkout in .venv, or bring it up to date
	@"$(PYTHON)" scripts/environment.py instep

tools:
	@$(REQUIRE) compiler python
	@"$(PYTHON)" scripts/environment.py tools
