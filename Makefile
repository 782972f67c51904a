PYTHON ?= python3.15
BIN := .venv/bin

.PHONY: install lock demo test test-wheel lint format docs

install: .venv/.installed

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.txt --editable .
	touch $@

# Pins the newest versions that pyproject.toml allows, for every platform.
lock:
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --upgrade --no-annotate --quiet \
		--custom-compile-command "make lock" --output-file requirements.txt

demo: install
	$(BIN)/pipeline demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

test-wheel:
	PYTHON=$(PYTHON) tests/test_wheel.sh

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: install
	$(BIN)/python docs/generate_reference.py
	$(BIN)/python docs/generate_api.py
