PYTHON ?= python3
PEER_PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin

# pip leaves Python to compile only the modules that are used. Many containers forbid it to keep
# them, so that every process would compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow check docs benchmark

demo: $(VENV)/installed-core
	$(BIN)/widelimit report

# The workers fill the cores, and BLAS's idle threads would spin on them.
test: export OPENBLAS_NUM_THREADS = 1
test: $(VENV)/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow"

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow

check: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/installed-dev .venv-peer/installed .venv-nuts/installed
	$(BIN)/python -m pip install --quiet jax torch
	$(BIN)/python benchmarks/run.py .venv-peer/bin/python
	$(BIN)/python benchmarks/waits.py
	$(BIN)/python benchmarks/distillation.py .venv-peer/bin/python
	$(BIN)/python benchmarks/monte_carlo.py .venv-peer/bin/python
	$(BIN)/python benchmarks/posterior.py .venv-nuts/bin/python
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/marginals.py
	$(BIN)/python benchmarks/million_rows.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".$(if $(filter core,$*),,[$*])"
	@touch $@

.venv-%/installed: benchmarks/%-requirements.txt
	$(PEER_PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --requirement $<
	@touch $@
