PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

DEVICE ?= cuda
REPORT_DIR ?= runs/gpu-check

.PHONY: install demo test test-all lint docs site gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --quiet -m "not slow"

test-all: test
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --quiet -m slow

docs: install
	$(BIN)/python docs/write_api.py > docs/api.md

site: install
	$(BIN)/python -m mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# It installs nothing, so that it runs without a network: on .venv if that is set up, and otherwise on PYTHON.
gpu-check:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check --device $(DEVICE) --folder "$(REPORT_DIR)"
