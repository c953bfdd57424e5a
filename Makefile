PYTHON ?= python3
BIN := .venv/bin
DEMO_MODEL := HuggingFaceTB/SmolVLM-256M-Instruct

.PHONY: demo test

demo: .venv/.runtime
	$(BIN)/python -m experiments.cache --model $(DEMO_MODEL) --n-mazes 8 --out runs/demo --overwrite
	$(BIN)/python -m analyses.similarity runs/demo
	$(BIN)/python -m analyses.report runs/demo

# Tests start many processes, and without cached bytecode each would compile torch anew.
test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch $@
