PYTHON ?= python3
BIN := .venv/bin

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench chaos

demo: .venv/base
	$(BIN)/python examples/demo.py

# More processes than cores, as many tests mostly wait for a server.
test: .venv/dev
	$(BIN)/pytest -q -n 5 --dist loadgroup $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/dev
	$(BIN)/python -m chaos $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/dev .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$(@F)]'
	@touch $@
