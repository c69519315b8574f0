PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks $(BENCHMARK_FLAGS)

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
