# Each target sets up the environment that it needs. Pass overrides with ARGS: make train ARGS="buffer=rollout"
PYTHON ?= python3
BIN := .venv/bin
PIP := pip install --quiet --disable-pip-version-check

.PHONY: train test test-all lint docs learn reproduce bench gpu-check

train: .venv/.train
	$(BIN)/python train.py $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow" --hypothesis-profile quick -o filterwarnings=error $(ARGS)

test-all: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

learn: .venv/.dev
	$(BIN)/python -m benchmarks.learning $(ARGS)

reproduce: .venv/.dev
	$(BIN)/python -m benchmarks.learning.reproduce $(ARGS)

bench: .venv-bench/.bench
	.venv-bench/bin/python -m benchmarks $(ARGS)

# Installs nothing, so that it works with no network. It takes PYTHON if that is given, or else an environment made here.
MADE := $(dir $(wildcard .venv-bench/.bench) $(wildcard .venv/.dev))
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(firstword $(MADE:%=%bin/python) $(PYTHON)),$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

# $(call install,environment,extras)
define install
	test -x $(1)/bin/python || $(PYTHON) -m venv $(1)
	$(1)/bin/python -m $(PIP) -c constraints.txt -e ".$(2)"
endef

.venv/.train: pyproject.toml constraints.txt
	$(call install,.venv,)
	touch $@

# gymnax would hold Gymnasium back for all other tests, though it runs on the newest.
.venv/.dev: pyproject.toml constraints.txt
	$(call install,.venv,[dev])
	$(BIN)/python -m $(PIP) --no-deps gymnax==1.1.0
	touch $@

.venv-bench/.bench: pyproject.toml constraints.txt
	$(call install,.venv-bench,[bench])
	touch $@
