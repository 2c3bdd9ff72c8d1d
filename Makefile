PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# The tests start Python hundreds of times, and should meet the .pyc files that users do.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test slow variants upgrade lint gpu

demo: $(VENV)/.runtime
	$(BIN)/kbisect demo

quick: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/fast

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow and not variant" --cov kbisect --cov-report term:skip-covered

slow: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "slow and not variant"

variants: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m variant

upgrade: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 tests/upgrade.py

gpu: $(VENV)/.dev
	$(PIP) liger-kernel flash-linear-attention
	$(BIN)/pytest -m gpu --numprocesses 4
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/python -m benchmarks.checks kernels

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(PIP) --no-compile --editable '.[cluster,cuda,dev]'
	@# A trial's writes are dropped, its .pyc files too, so each would otherwise compile these anew.
	$(BIN)/python -c 'import lightning, wandb; from transformers import GPT2Model, LlamaModel, Trainer'
	touch $@
