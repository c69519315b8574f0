PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint benchmark gpu

demo: .venv/.demo
	$(BIN)/python -m examples.demo

test: .venv/.dev
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks $(BENCHMARK_FLAGS)

# It installs nothing, since a GPU machine may have no network: it uses .venv if there is one, or else $(PYTHON).
gpu:
	HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(GPU_FLAGS)

# torch goes first and pinned: an open range can fetch gigabytes of another build.
.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	touch $@

.venv/.demo: .venv/.torch setup.cfg
	$(BIN)/pip install --quiet --editable ".[demo]"
	touch $@

# fairscale ships as source, and its build imports torch.
.venv/.dev: .venv/.torch setup.cfg
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-build-isolation --no-deps fairscale==0.4.13
	touch $@
