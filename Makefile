PYTHON ?= python3
MINUTES ?= 10
BIN := .venv/bin

.PHONY: demo test fuzz soak lint bench

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: .venv/.installed
	$(BIN)/python -m compileall -q codemode
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

fuzz: .venv/.installed
	$(BIN)/python tests/properties/fuzz.py $(MINUTES)

soak: .venv/.installed
	$(BIN)/python tests/soak/soak.py

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv-bench/.installed
	.venv-bench/bin/python -m compileall -q codemode
	.venv-bench/bin/python benchmarks/run.py

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[all,dev]"
	touch $@

# The peers get an environment of their own, so that they cannot affect the tests.
.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable ".[all]" --requirement benchmarks/requirements.txt
	touch $@
