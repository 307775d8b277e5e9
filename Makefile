# Each target sets up what it needs in .venv. Pass settings as ARGS, as in: make train ARGS="--seed 1"
PYTHON ?= python3
VENV := .venv
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# Beside an NVIDIA GPU, `===` rules out a +cpu build that pip would otherwise prefer or keep.
# A build for another CUDA, which an older driver needs, is left in place.
TORCH := $(shell grep '^torch==' $(CONSTRAINTS))
ifneq ($(shell nvidia-smi -L 2>/dev/null | grep ^GPU),)
TORCH := $(if $(wildcard $(VENV)/lib/*/site-packages/torch-*+cu*),$(TORCH),$(subst ==,===,$(TORCH)))
endif
INSTALL := DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --no-compile --constraint $(CONSTRAINTS) "$(TORCH)"
# Few of the installed modules are ever imported, so each is compiled when it first is, and must be kept.
unexport PYTHONDONTWRITEBYTECODE
SOURCES := pyproject.toml setup.py $(CONSTRAINTS) $(wildcard csrc/*)

.PHONY: train test lint pytest test-oldest check-install bench gpu-check asan

train: $(VENV)/.installed
	$(BIN)/python -m canvasanneal.train $(ARGS)

test: lint pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

pytest: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-oldest:
	$(MAKE) pytest VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

check-install:
	PYTHON=$(PYTHON) tests/check_install.sh

bench: $(VENV)/.installed-dev
	$(BIN)/pytest benches/ $(ARGS)

# A Python that has the packages is used as it is, so that a host with no network can run this.
GPU_CHECK := -m benches.gpu_check --output gpu-report $(ARGS)
gpu-check:
	@if $(PYTHON) -c 'import pytest_benchmark, transformers, triton, torch' 2>/dev/null; then $(PYTHON) $(GPU_CHECK); \
	else $(MAKE) $(VENV)/.installed-dev && $(BIN)/python $(GPU_CHECK); fi

# The tests of the C++ kernels, on a build of them under AddressSanitizer. Needs GCC on Linux.
asan: $(VENV)/.installed-dev
	PYTHON=$(BIN)/python tests/ops/asan.sh $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	@touch $@ $(VENV)/.installed
