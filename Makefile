PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-floors lint bench gpu-check docs site check-wheel

demo: $(VENV)/.base
	$(BIN)/fedalign demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# uv comes with Flower.
test-floors: $(VENV)/.base
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-floors
	$(BIN)/uv pip install --python $(VENV)-floors --resolution lowest-direct --editable '.[test]'
	$(VENV)-floors/bin/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-check: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

docs: $(VENV)/.base
	$(BIN)/python -m fedalign.config.reference > docs/config.md

site: $(VENV)/.dev
	$(BIN)/mkdocs build

check-wheel: $(VENV)/.dev
	$(BIN)/python .ci/check_wheel.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("fedalign needs Python 3.11 or newer; try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	touch $@ $(VENV)/.base
