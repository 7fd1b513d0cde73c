PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PROGRAMS ?= 20000
TARGET ?= jax
SEED ?= 0

.PHONY: demo test test-slow lint fuzz bench

demo: $(VENV)/.demo
	$(BIN)/stagelift demo

test: lint
	$(BIN)/pytest -q -n 2

test-slow: $(VENV)/.test
	$(BIN)/pytest -q -m slow

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: $(VENV)/.test
	$(BIN)/python -m tests.fuzz --programs $(PROGRAMS) --target $(TARGET) --seed $(SEED)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[jax]"
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[jax,torch,tensorflow,remote,test]"
	$(BIN)/pip install -q --no-deps timm  # Its torchvision needs a CUDA build of torch.
	touch $@

$(VENV)/.bench: $(VENV)/.test
	$(BIN)/pip install -q -e ".[bench]"
	touch $@
