PYTHON ?= python3
MINUTES ?= 10
BIN := .venv/bin

# Modules are compiled when they are first used, which is quicker than compiling all at install.
INSTALL := install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow fuzz soak lint docs bench

demo: .venv/.core
	$(BIN)/python examples/demo.py

# Many tests wait for another process, so even two cores can keep three busy.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal
SLOW := tests/temporal tests/soak tests/properties

test: .venv/.installed
	$(PYTEST) $(SLOW:%=--ignore %)

test-slow: .venv/.installed
	$(PYTEST) $(SLOW)

fuzz: .venv/.installed
	$(BIN)/python tests/properties/fuzz.py $(MINUTES)

soak: .venv/.installed
	$(BIN)/python tests/soak/soak.py
	CODEMODE_KILLED_CELLS=200 $(BIN)/pytest -s tests/temporal/test_killed_workers.py

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/.installed
	$(BIN)/python docs/stage.py
	$(BIN)/zensical build --clean --strict

bench: .venv-bench/.installed
	.venv-bench/bin/python benchmarks/run.py $(ONLY)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) --editable .
	touch $@

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) --editable ".[all,dev]"
	touch $@

# The peers get an environment of their own, so that they cannot affect the tests.
.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip $(INSTALL) --editable ".[all]" --requirement benchmarks/requirements.txt
	touch $@
