PYTHON ?= python3
BIN := .venv/bin
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

# Without bytecode, every process that the tests start compiles torch and Prefect again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint docs bench system gpu-check test-lowest

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/headrace run examples/demo/job.yaml

docs: install
	$(BIN)/python -m headrace.cli.schema.reference docs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict headrace
	$(BIN)/lint-imports

# The tests use the mongod, weed (an S3 server) and llama-server on PATH, else these. With neither, those that
# need them skip.
SERVERS := $(if $(shell command -v mongod),,.venv/mongodb) $(if $(shell command -v weed),,.venv/seaweedfs) \
	$(if $(shell command -v llama-server),,.venv/llama.cpp)

.venv/mongodb .venv/seaweedfs .venv/llama.cpp: | install
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$@ --override-channels --channel conda-forge $(@F)

# The tests of the UI drive Chromium, and those of Ray need `ip`. Where this may install them, it does.
system:
	{ command -v chromium && command -v ip; } || [ "$$(id -u)" != 0 ] || ! command -v apt-get || \
		(apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium iproute2)

# The versions that many servers still load models with, to go in front of the others.
.venv/transformers4: | install
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ \
		transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2 sentence-transformers==5.1.2 datasets==4.4.1

test: lint system .venv/transformers4 $(if $(CONDA),$(SERVERS))
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

# LitData is only a peer, and its own requirements would replace torch.
.venv/litdata: | install
	$(BIN)/pip install --quiet --no-deps --target $@ litdata==0.2.76 lightning-utilities tifffile boto3 s3transfer obstore

DATA ?= ../shared/data

bench: install .venv/litdata
	PYTHONPATH=.venv/litdata $(BIN)/python -m benchmarks.table $(DATA) $(ONLY)

DEVICE ?= cuda

# It installs nothing, so that it works without a network.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check --device $(DEVICE)

# The lowest versions that pyproject.toml allows, in front of the others.
LOWEST := torch==2.11.0 torchvision==0.26.0 transformers==5.17.0 \
	sentence-transformers==6.0.1 tokenizers==0.23.2 huggingface-hub==1.33.0

.venv/lowest: | install
	$(BIN)/pip install --quiet --no-compile --target $@ $(LOWEST)

test-lowest: .venv/lowest
	PYTHONPATH=$(CURDIR)/.venv/lowest OMP_NUM_THREADS=1 $(BIN)/pytest --disable-plugin-autoload -p xdist \
		-p timeout --numprocesses 2 tests/causal tests/models tests/test_trainer.py tests/test_gpu_check.py
