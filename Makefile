PYTHON ?= python3
BIN := .venv/bin

# Without bytecode, every process that the tests start compiles torch and Prefect again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/headrace run examples/demo/job.yaml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict headrace
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

bench: install
	$(BIN)/python -m benchmarks.prepare $(DATA)
