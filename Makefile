PYTHON ?= python3
BIN := .venv/bin
# Two test files at a time. The tests of one file share servers and runs, so they stay together.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
PACKAGES := flows kernels storage tasks trainer
NATIVE := CMakeLists.txt $(wildcard kernels/cpu/csrc/* tasks/csrc/* trainer/csrc/*)

.PHONY: install demo test test-slow gpu-rehearsal lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/halograph demo

test: install
	$(PYTEST) -m 'not slow and not rehearsal'

test-slow: install build/cuda-triton/installed
	$(PYTEST) -m slow

# The tests compile the GPU kernels with this Triton.
build/cuda-triton/installed: tests/kernels/gpu/cuda-triton.txt | install
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@

# The trainer's GPU path on a stand-in device, even where there is a GPU. See docs/guides/gpu-training.md.
gpu-rehearsal: install
	CUDA_VISIBLE_DEVICES= $(PYTEST) tests/rehearsal

# mypy needs the folders under their installed names, which the link gives them.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing && ln -sfn ../.. build/typing/halograph
	$(BIN)/mypy $(PACKAGES:%=-p halograph.%)

# Runs from the source folders with no install, so that a GPU machine's own torch will do. See docs/guides/gpu.md.
# PART=NAME runs one part of it.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
.PHONY: gpu-check
gpu-check:
	mkdir -p build/source && ln -sfn ../.. build/source/halograph
	PYTHONPATH="$(CURDIR)/build/source$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) -m benchmarks.gpu_check $(PART)
