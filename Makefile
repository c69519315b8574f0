PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# glibc would hand freed tensors back to the system, and each step would fault their pages in again.
KEEP_HEAP := MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=1073741824
# A worker with one thread for each core. Each takes a run of neighbouring tests, which share imports and fixtures.
PYTEST := OMP_NUM_THREADS=1 $(KEEP_HEAP) $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal

.PHONY: demo quick test test-oldest test-newest lint benchmark gpu

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

test: $(VENV)/.dev
	$(PYTEST) $(PYTEST_FLAGS)

# The engine, the planner and the stored formats, without other libraries, processes or the front ends.
CORE := tests/test_wrapper.py tests/test_contexts.py tests/test_pickling.py tests/modules tests/snapshot tests/measure \
	tests/engine tests/generated tests/released tests/planning/model tests/planning/test_fit.py tests/planning/test_plan.py

quick: lint
	$(PYTEST) --quiet $(CORE) $(PYTEST_FLAGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH='torch==2.11.*'

test-newest:
	$(MAKE) test VENV=.venv-newest TORCH=torch

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(BENCHMARK_FLAGS)

# It installs nothing, since a GPU machine may have no network: it uses .venv if there is one, or else $(PYTHON).
# Each part stops within ten minutes. GPU_FLAGS="--parts loops" runs one.
gpu:
	HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(GPU_FLAGS)

# torch goes first and pinned: an open range can fetch gigabytes of another build.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	touch $@

$(VENV)/.demo: $(VENV)/.torch setup.cfg
	$(BIN)/pip install --quiet --editable ".[demo]"
	touch $@

# fairscale ships as source, and its build imports torch.
$(VENV)/.dev: $(VENV)/.torch setup.cfg
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-build-isolation --no-deps fairscale==0.4.13
	touch $@
