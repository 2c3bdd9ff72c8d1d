PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint gpu

demo: $(VENV)/.runtime
	$(BIN)/kbisect demo

test: lint
	$(BIN)/python -m compileall -q kbisect # as an install would: the tests start it hundreds of times
	$(BIN)/pytest --numprocesses 3 --dist worksteal

gpu: $(VENV)/.dev
	$(PIP) liger-kernel
	$(BIN)/pytest -m gpu --numprocesses 4
	$(BIN)/python -m benchmarks.gpu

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
	$(PIP) --editable '.[cluster,cuda,dev]'
	touch $@
