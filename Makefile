PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-thorough test-models bench clean

demo: $(VENV)/.all
	$(BIN)/purepen demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup $(ARGS)

test-thorough: $(VENV)/.dev
	$(BIN)/pytest tests/properties --hypothesis-profile thorough $(ARGS)

test-models: $(VENV)/.dev
	$(INSTALL) transformers
	$(BIN)/pytest -m download $(ARGS)

bench: $(VENV)/.all
	$(BIN)/python -m bench $(ARGS)

clean:
	rm -rf $(VENV)

# One stamp for each extra, so that a target installs what it needs, once.
$(VENV)/.all $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
