PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs installs benchmark-tools

demo: .venv/.package
	$(BIN)/gplie demo

# The tests' tensors are small, so a process for each core gains more than threads do.
test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Runs the tutorials that have changed, for their pictures. PICTURES=0 runs none.
PICTURES ?= 1
docs: .venv/.docs
	$(BIN)/sphinx-build -W --keep-going -q -D plot_gallery=$(PICTURES) docs build/docs

# A wheel, a git URL and the oldest dependencies, each in a new environment outside the checkout.
installs:
	PYTHON="$(PYTHON)" .ci/installs $(ARGS)

benchmark-tools: .venv/.benchmarks

.venv/.package: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev .venv/.docs .venv/.benchmarks: .venv/.%: .venv/.package
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
