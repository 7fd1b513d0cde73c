PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PROGRAMS ?= 20000
TARGET ?= jax
SEED ?= 0
# Each is a Python and the JAX to test with it. On 3.11, `make test` has the oldest JAX.
VERSIONS ?= python3.12:0.10.2 python3.13:0.12.2 python3.14:0.12.2
# Flax 0.12.12 cannot be imported with JAX 0.12.2.
NEED_FLAX := --ignore tests/jax/test_transformations.py \
  --deselect tests/identity/test_values.py::test_digests_tell_values_apart_and_repeat[jax_values] \
  --deselect tests/identity/test_values.py::test_digests_do_not_depend_on_the_hash_seed_or_folder[jax_values]

.PHONY: demo test test-slow test-versions lint fuzz bench

demo: $(VENV)/.demo
	$(BIN)/stagelift demo

test: lint
	$(BIN)/pytest -q -n 2

test-slow: $(VENV)/.test
	$(BIN)/pytest -q -m slow

test-versions:
	set -e; for pair in $(VERSIONS); do \
	  venv=$(VENV)/versions/$$(basename $$pair | tr : -); \
	  $${pair%:*} -m venv $$venv; \
	  $$venv/bin/pip install -q -e ".[jax,remote,test]" "jax==$${pair##*:}"; \
	  TEST_FRAMEWORKS=jax $$venv/bin/pytest -q -n 2 -k "not torch and not tensorflow" \
	    $$(test $${pair##*:} != 0.12.2 || echo $(NEED_FLAX)) \
	    tests/conformance tests/staging tests/jax tests/identity tests/product \
	    tests/editing/test_edits.py tests/editing/test_queries.py; \
	done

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
