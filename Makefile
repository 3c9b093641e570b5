PYTHON ?= python3
# Without a GPU, the tests are kept against these releases: the interpreter of other Triton releases has faults.
ON_CPU := "torch==2.13.0" "triton==3.8.*; sys_platform == 'linux'"
TORCH ?= $(if $(shell command -v nvidia-smi),torch,$(ON_CPU))
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-fast test-slow test-gluon test-gpu test-releases test-releases-quick lint

$(READY): pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev,evals]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/train.py --output runs/demo
	$(BIN)/python examples/generate.py runs/demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal --durations 20 -m "not slow and not huge"

# One case of each test function, without the files that start ranks, compile every kernel or install the package.
test-fast: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow and not huge" --one-case \
		--ignore tests/distributed --ignore tests/kernels/test_ahead_of_time.py --ignore tests/package/test_install.py

test-slow: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m slow

# The Gluon kernels compile only on the release that they were checked on.
test-gluon: $(READY)
	test -d .venv/triton-3.6 || $(BIN)/pip install --quiet --no-deps --target .venv/triton-3.6 "triton==3.6.0"
	PYTHONPATH=$(CURDIR)/.venv/triton-3.6 $(BIN)/python -m pytest -q -m gluon tests/kernels/test_ahead_of_time.py tests/kernels/test_launch.py

test-gpu: $(READY)
	$(BIN)/python -m pytest -q -n 8 -m "gpu and not huge"
	$(BIN)/python -m pytest -q -m huge

test-releases: $(READY)
	$(BIN)/python tests/releases.py all

test-releases-quick: $(READY)
	$(BIN)/python tests/releases.py quick

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
