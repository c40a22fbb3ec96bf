PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet -c constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: demo test test-slow test-simulators lint docs wheel-check

demo: .venv/.installed
	$(BIN)/hookedmesa patch --pair large-v3

test: .venv/.installed-dev
	$(PYTEST) -m "not slow and not simulators"

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

test-simulators: .venv/.installed-dev
	$(INSTALL) --no-compile -e ".[envpool,gymnax,playground]" sbx-rl transformers
	$(PYTEST) -m simulators tests/simulators

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/python -m docs.make_api

wheel-check: .venv/.installed-dev
	bash .ci/check-wheel

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e ".[dev]"
	touch $@ .venv/.installed
