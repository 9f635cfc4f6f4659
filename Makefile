# A thin front over CMake's presets. `make help` lists the targets.

PRESET ?= release
DEBIAN_DATA := /usr/share/datasets/fashion-mnist
DATA ?= $(DEBIAN_DATA)
# In quotes, for a name with spaces, the shell would not expand a leading ~.
DATA_FOLDER := "$(subst ~/,$(HOME)/,$(DATA))"
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=

BUILD := build/$(PRESET)
CONFIGURE := cmake --preset $(PRESET) $(CMAKE_FLAGS)
DEVELOPMENT := -DTENFUSE_BUILD_TESTS=ON -DTENFUSE_BUILD_PYTHON=ON -DTENFUSE_PRECOMPILE_HEADERS=ON \
               -DPython_EXECUTABLE=$(CURDIR)/.venv/bin/python
# Installing the package is no help for a folder of your own.
INSTALL_DATA := test -d $(DATA_FOLDER) -o $(DATA_FOLDER) != $(DEBIAN_DATA) || scripts/setup.sh data
CTEST := ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS)
CXX_SOURCES := git ls-files -z '*.cpp' '*.hpp' '*.cuh'

# The slow sweeps run a sample, which changes with the commit.
TENFUSE_TEST_SEED ?= $(shell printf %d 0x0$$(git rev-parse --short=7 HEAD 2>/dev/null))
test test-arm sanitize-short: export TENFUSE_TEST_SEED := $(TENFUSE_TEST_SEED)

# The peers are installed without bytecode, and each test process would compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build demo venv develop test test-full test-arm test-emulator sanitize sanitize-short fuzz \
        check-format lint tidy mypy format docs dist clean help

build: ## Build the library and the tenfuse command
	@scripts/setup.sh build
	@$(if $(CMAKE_FLAGS),,test -f $(BUILD)/build.ninja ||) $(CONFIGURE)
	cmake --build $(BUILD) --parallel $(JOBS) --target tenfuse_cli

demo: build ## Train on Fashion-MNIST; ARGS="--device cuda" passes options
	@$(INSTALL_DATA)
	$(BUILD)/bin/tenfuse train --data $(DATA_FOLDER) --out build/fashion-mnist.safetensors $(ARGS)

venv:
	@scripts/setup.sh python

# pip mostly waits, so the library builds meanwhile.
develop: ## Build everything: the tests, the examples and the Python package too
	@scripts/setup.sh build test wheel
	@$(MAKE) --no-print-directory --jobs=2 build venv
	$(CONFIGURE) $(DEVELOPMENT)
	cmake --build $(BUILD) --parallel $(JOBS)

test: develop ## Run the tests, on each device that this machine has
	@echo "TENFUSE_TEST_SEED=$(TENFUSE_TEST_SEED)"
	$(CTEST)

test-full: develop ## Also the multi-gigabyte cases, the demo, the installs, Arm and the sanitizers
	@$(INSTALL_DATA)
	TENFUSE_TEST_FULL=1 TENFUSE_TEST_DATA=$(DATA_FOLDER) $(CTEST)
	scripts/test-install.sh
	$(MAKE) test-arm test-emulator sanitize

test-arm: ## Cross-compile, and run the conformance suite on NEON under qemu; ARGS=--short for a part
	@scripts/setup.sh build arm
	scripts/test-arm.sh $(ARGS)

test-emulator: develop ## Run the CUDA kernels on the processor, as an A100's; for x86-64 Linux
	cmake --build $(BUILD) --parallel $(JOBS) --target test_emulator

sanitize: ## Run the tests under ASan with UBSan (clang), and under TSan (g++)
	@scripts/setup.sh build test python clang
	JOBS=$(JOBS) scripts/sanitize.sh $(CMAKE_FLAGS)

sanitize-short: develop ## Run a part of them on a sanitized library for the CPU alone
	JOBS=$(JOBS) scripts/sanitize-short.sh $(BUILD)

fuzz: ## Fuzz each parser for FUZZ_SECONDS (600), with clang; ARGS="npy npz" picks some
	@scripts/setup.sh build test python clang
	$(CONFIGURE) $(DEVELOPMENT)
	cmake --build $(BUILD) --parallel $(JOBS) --target fuzzers
	scripts/fuzz.sh $(BUILD) $(or $(FUZZ_SECONDS),600) $(ARGS)

check-format: ## Check with clang-format and ruff, which needs no build
	@scripts/setup.sh format
	$(CXX_SOURCES) | xargs -0 clang-format --dry-run --Werror
	.venv/bin/ruff format --check
	.venv/bin/ruff check

# mypy has one thread, and by itself would leave the other cores idle.
lint: check-format develop ## Also with clang-tidy and mypy
	@scripts/setup.sh lint
	@$(MAKE) --no-print-directory --jobs=2 --keep-going tidy mypy

tidy:
	cmake --preset lint >/dev/null
	run-clang-tidy -p build/lint -j $(JOBS) -quiet '^(?!.*(/nanobind-static\.dir/|_embedded_files\.cpp))'

mypy:
	.venv/bin/mypy

format: ## Format the C++, CUDA and Python sources
	@scripts/setup.sh format
	$(CXX_SOURCES) | xargs -0 clang-format -i
	.venv/bin/ruff format

docs: develop ## Write the API reference into build/docs
	PYTHONPATH=$(BUILD)/python .venv/bin/python scripts/reference build/docs

dist: ## Make an sdist, and a manylinux wheel from it, in dist/
	@scripts/setup.sh build wheel
	scripts/dist.sh dist

clean: ## Remove what was built; .deps and .venv stay
	rm -rf build

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-15s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
