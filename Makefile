# `make demo` and `make test` set up everything that they need, in .venv and build/.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# ON builds only for this machine's instruction set and GPUs, which is several times faster. The
# tests need every kernel, and once they are set up the other targets reuse their build.
NATIVE ?= $(if $(wildcard build/catch2),OFF,ON)

VENV := $(CURDIR)/.venv
BUILD := build/cmake
export PATH := $(VENV)/bin:$(PATH)

CXX_FILES := $(shell find csrc torch_ext include tests benchmarks examples -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_REQUIREMENTS := import tomllib; \
  print(*tomllib.load(open('pyproject.toml', 'rb'))['build-system']['requires'], sep='\n')
NARROWER_ISAS := import torch; \
  print(*{'AVX512': ['avx2', 'default'], 'AVX2': ['default']}.get(torch.backends.cpu.get_cpu_capability(), []), sep='\n')
# Test processes run in parallel, so idle OpenMP threads must not spin.
PASSIVE_WAIT := OMP_WAIT_POLICY=passive
PYTEST := $(PASSIVE_WAIT) $(VENV)/bin/pytest -q

# uv downloads in parallel and resolves the test dependencies in seconds, where pip takes minutes.
INSTALL := $(VENV)/bin/uv pip install --python $(VENV)/bin/python --no-build-isolation-package torchlot
CMAKE_BUILD := $(VENV)/bin/cmake --build $(BUILD) --parallel $(JOBS) --target

# Builds the package in place, with the CMake options $(1). The editable install comes last, since
# it would otherwise run the compilers itself and hide their progress.
define build_package
$(VENV)/bin/cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(VENV)/bin/python $(1) $(CMAKE_ARGS)
$(CMAKE_BUILD) _C
$(VENV)/bin/cmake --install $(BUILD) --prefix python/torchlot
@test $(VENV)/bin/torchlot -nt $(VENV)/build-dependencies || $(INSTALL) --reinstall-package torchlot --editable .
endef

.PHONY: gpu-check package-check demo test bench build build-for-tests lint format test-cpp test-python clean
.NOTPARALLEL:

demo: build
	$(VENV)/bin/python -m torchlot demo

test: lint test-cpp test-python

bench: build-for-tests
	$(CMAKE_BUILD) torchlot_shim
	$(VENV)/bin/python benchmarks/run.py $(ONLY)

build: $(VENV)/build-dependencies
	$(call build_package,-DTORCHLOT_NATIVE=$(NATIVE))

build-for-tests: $(VENV)/test-dependencies build/catch2
	$(call build_package,-DTORCHLOT_NATIVE=OFF -DTORCHLOT_DEVELOPER=ON -DCMAKE_PREFIX_PATH=$(CURDIR)/build/catch2/usr)

lint: build-for-tests
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	@$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/lint-imports --no-cache --no-logo
	$(VENV)/bin/mypy
	$(CMAKE_BUILD) tidy

format: $(VENV)/test-dependencies
	$(VENV)/bin/ruff check --fix-only --quiet
	$(VENV)/bin/ruff format
	@$(VENV)/bin/clang-format -i $(CXX_FILES)

test-cpp: build-for-tests
	$(CMAKE_BUILD) torchlot_tests torchlot_sanitized_tests
	$(PASSIVE_WAIT) $(VENV)/bin/ctest --test-dir $(BUILD)/tests/cpp --output-on-failure --parallel $(JOBS)

test-python: build-for-tests
	$(CMAKE_BUILD) torchlot_shim
	$(PYTEST) --numprocesses 2 --dist loadfile --no-loadscope-reorder
	@# The vector kernels' tests again, on the narrower instruction sets.
	$(VENV)/bin/python -c "$(NARROWER_ISAS)" | xargs -P $(JOBS) -I ISA env ATEN_CPU_CAPABILITY=ISA \
	  $(PYTEST) -k 'not shim and not cuda' tests/python/ops/test_ops.py tests/python/ops/test_segment_reduce.py \
	  tests/python/clipping/test_clipping_recurrent.py

gpu-check:
	PYTHON=$(PYTHON) JOBS=$(JOBS) bash tests/gpu_check.sh

package-check: $(VENV)/build-dependencies
	PYTHON=$(VENV)/bin/python MAX_JOBS=$(JOBS) bash tests/package_check.sh

clean:
	rm -rf build python/torchlot/*.so python/torchlot/include python/torchlot/share $(VENV)/*-dependencies

# torchlot is built without isolation, so that incremental builds keep the same cmake and ninja.
$(VENV)/build-dependencies: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet 'uv>=0.14'
	$(VENV)/bin/python -c "$(BUILD_REQUIREMENTS)" | $(INSTALL) --requirements - 'torch>=2.11'
	$(INSTALL) --requirements pyproject.toml
	touch $@

$(VENV)/test-dependencies: $(VENV)/build-dependencies
	$(INSTALL) --requirements pyproject.toml --extra test
	touch $@

build/catch2: cmake/get_catch2.sh
	bash cmake/get_catch2.sh $@
	touch $@
