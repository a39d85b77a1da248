PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark-tools

demo: .venv/.package
	$(BIN)/gplie demo

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark-tools: .venv/.benchmarks

.venv/.package: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev .venv/.benchmarks: .venv/.%: .venv/.package
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
