PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST = $(BIN)/python -m pytest
# Two ranks cannot share one GPU, so with only one the demos run on the CPU.
HIDE_GPU = $(if $(filter 1,$(shell nvidia-smi -L 2>/dev/null | wc -l)),CUDA_VISIBLE_DEVICES=)
TORCHRUN = $(HIDE_GPU) $(BIN)/python -m torch.distributed.run --nproc-per-node 2 \
	--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1

.PHONY: install demo demo-score test test-slow test-mpi test-gpu lint bench

install: $(VENV)/.installed

# SETUP_VENV lets another tool make the environment.
SETUP_VENV ?= $(PYTHON) -m venv $(VENV)
$(VENV)/.installed: pyproject.toml setup.py constraints.txt $(wildcard rlcore/ops/_kernels/csrc/*)
	test -x $(BIN)/python || $(SETUP_VENV)
	$(PIP) --editable '.[dev]'
	touch $@

demo: install
	$(TORCHRUN) examples/grpo.py --output runs/demo-$$(date +%Y%m%d-%H%M%S) $(ARGS)

demo-score: install
	$(TORCHRUN) examples/score.py --pp 2 $(ARGS)

test: install
	$(PYTEST) $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

test-gpu: install
	$(PYTEST) -m gpu $(ARGS)

test-mpi: install
	$(PIP) mpi4py mpich
	$(BIN)/mpiexec -hosts 127.0.0.1 -iface lo -n 4 $(PYTEST) -q -p no:cacheprovider --with-mpi -m mpi tests/functional/test_mpi.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Only one file of verl is used, so its many dependencies stay out.
bench: install
	$(PIP) liger-kernel
	$(PIP) --no-deps verl
	$(BIN)/python -m benchmarks $(ARGS)
