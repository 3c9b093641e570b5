PYTHON ?= python3
TORCH ?= torch
OLDEST_TORCH := 2.10.0
OLDER_TRITONS := 3.6.0 3.7.1 3.8.0
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo docs test test-fast test-slow test-gluon test-gpu test-newest test-torch test-releases test-releases-quick lint

$(READY): pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev,docs,evals]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/train.py --output runs/demo
	$(BIN)/python examples/generate.py runs/demo

docs: $(READY)
	$(BIN)/mkdocs build --strict

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal --durations 20 -m "not slow and not huge"

# One case of each test function, without the files that start ranks, compile every kernel or install the package.
test-fast: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow and not huge" --one-case \
		--ignore tests/distributed --ignore tests/kernels/test_ahead_of_time.py --ignore tests/package/test_install.py

test-slow: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m slow

.venv/triton-%: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@.partial "triton==$*"
	mv $@.partial $@

# `make test` runs the same on the Triton that torch brought.
test-gluon: $(READY) $(OLDER_TRITONS:%=.venv/triton-%)
	for release in $(OLDER_TRITONS); do \
		PYTHONPATH=$(CURDIR)/.venv/triton-$$release $(BIN)/python -m pytest -q -m gluon tests/kernels || exit; \
	done

.venv/oldest-torch/.ready: pyproject.toml | $(READY)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "torch==$(OLDEST_TORCH)" --editable ".[dev]"
	touch $@

# The interpreter of Triton 3.6, which the oldest torch brings, has bugs. So without a GPU it gets a later one.
TORCH_TESTS := -m pytest -q -n 2 --dist worksteal -m "not slow and not huge" tests/ops/core tests/modules/test_custom_ops.py \
	tests/compat/test_torch_internals.py tests/models/test_compile.py tests/models/test_generate.py
INTERPRETER := $(if $(shell command -v nvidia-smi),,PYTHONPATH=$(CURDIR)/.venv/triton-3.8.0)
test-torch: $(READY) .venv/oldest-torch/.ready .venv/triton-3.8.0
	OMP_NUM_THREADS=1 $(INTERPRETER) .venv/oldest-torch/bin/python $(TORCH_TESTS)
	OMP_NUM_THREADS=1 $(BIN)/python $(TORCH_TESTS)

test-gpu: $(READY)
	$(BIN)/python -m pytest -q -n 8 -m "gpu and not huge"
	$(BIN)/python -m pytest -q -m huge

test-releases: $(READY)
	$(BIN)/python tests/releases.py all

test-releases-quick: $(READY)
	$(BIN)/python tests/releases.py quick

# pip keeps the Triton that torch pins, so the newest one goes beside it.
test-newest: $(READY)
	$(BIN)/pip install --quiet --upgrade torch transformers
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/newest-triton triton
	PYTHONPATH=$(CURDIR)/.venv/newest-triton $(MAKE) test

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
