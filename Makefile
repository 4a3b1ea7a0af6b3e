PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
DEVICE ?= cuda
# Not `--dist loadgroup`, under which a test that crashes its worker can end the run.
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist load
VERSIONS := test-oldest test-target test-newest

.PHONY: demo test test-slow test-thorough test-models test-versions $(VERSIONS) bench gpu-report clean

demo: $(VENV)/.all
	$(BIN)/purepen demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m "not slow and not download" $(ARGS)

test-slow: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m "slow and not download" $(ARGS)

test-thorough: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) tests/properties --hypothesis-profile thorough $(ARGS)

test-models: $(VENV)/.dev
	$(BIN)/pytest -m download $(ARGS)

test-versions: $(VERSIONS)

# Each has an environment of its own, pinned by its file in versions/.
$(VERSIONS): test-%: $(VENV)/.dev
	$(BIN)/uv venv --quiet --allow-existing --python $(if $(filter oldest,$*),3.11,3.12) $(VENV)/versions/$*
	$(BIN)/uv pip install --quiet --python $(VENV)/versions/$* --constraint versions/$*.txt --editable ".[dev]"
	OMP_NUM_THREADS=1 $(VENV)/versions/$*/bin/python $(PYTEST) $(ARGS)

# In the active environment, since a GPU machine has its own builds and may have no network.
gpu-report:
	$(PYTHON) -m bench.report --device $(DEVICE) $(if $(PARTS),--parts $(PARTS)) $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m bench $(ARGS)

clean:
	rm -rf $(VENV)

# One stamp for each extra, so that a target installs what it needs, once.
$(VENV)/.all $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
