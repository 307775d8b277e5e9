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
INSTALL := DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --no-compile --constraint $(CONSTRAINTS)
# Few of the installed modules are ever imported, so each is compiled when it first is, and must be kept.
unexport PYTHONDONTWRITEBYTECODE
# The package is installed apart from its dependencies, so that with --jobs its C++ compiles meanwhile.
INSTALLED := $(VENV)/.dependencies $(VENV)/.built
INSTALLED_DEV := $(VENV)/.dependencies-dev $(VENV)/.built
LIST_DEPENDENCIES := $(BIN)/python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
	extras = map(project["optional-dependencies"].get, sys.argv[1:]); \
	print(*sum(extras, project["dependencies"]), sep="\n")' < pyproject.toml

.PHONY: train test lint pytest test-oldest check-install bench gpu-check asan

train: $(INSTALLED)
	$(BIN)/python -m canvasanneal.train $(ARGS)

test: lint pytest

lint: $(INSTALLED_DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

pytest: $(INSTALLED_DEV)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-oldest:
	$(MAKE) pytest VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

check-install:
	PYTHON=$(PYTHON) tests/check_install.sh

bench: $(INSTALLED_DEV)
	$(BIN)/pytest benches/ $(ARGS)

# A Python that has the packages is used as it is, so that a host with no network can run this.
GPU_CHECK := -m benches.gpu_check --output gpu-report $(ARGS)
gpu-check:
	@if $(PYTHON) -c 'import pytest_benchmark, transformers, triton, torch' 2>/dev/null; then $(PYTHON) $(GPU_CHECK); \
	else $(MAKE) $(INSTALLED_DEV) && $(BIN)/python $(GPU_CHECK); fi

# The tests of the C++ kernels, on a build of them under AddressSanitizer. Needs GCC on Linux.
asan: $(INSTALLED_DEV)
	PYTHON=$(BIN)/python tests/ops/asan.sh $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: pyproject.toml setup.py $(wildcard csrc/*) | $(BIN)/python
	$(INSTALL) --no-deps --editable .
	@touch $@

$(VENV)/.dependencies: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(LIST_DEPENDENCIES) > $@.txt
	$(INSTALL) "$(TORCH)" --requirement $@.txt
	@touch $@

$(VENV)/.dependencies-dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(LIST_DEPENDENCIES) dev > $@.txt
	$(INSTALL) "$(TORCH)" --requirement $@.txt
	@touch $@ $(VENV)/.dependencies
