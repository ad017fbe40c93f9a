PYTHON ?= python3
BIN := .venv/bin
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

# Without bytecode, every process that the tests start compiles torch and Prefect again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint bench browser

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

# The tests use the mongod on PATH, else this one. With neither, those that need it skip.
.venv/mongodb/bin/mongod: | install
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv/mongodb --override-channels --channel conda-forge mongodb

# The tests of the UI drive the Chromium on PATH. Where this may install one, it does; else they skip.
browser:
	command -v chromium || [ "$$(id -u)" != 0 ] || ! command -v apt-get || \
		(apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium)

test: lint browser $(if $(shell command -v mongod),,$(if $(CONDA),.venv/mongodb/bin/mongod))
	$(BIN)/pytest

bench: install
	$(BIN)/python -m benchmarks.$(or $(NAME),prepare) $(DATA)
