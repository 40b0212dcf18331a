# Every target installs what it needs into a virtual environment, once.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# The oldest release that fxstruct supports, and the newest that it has been tested on.
OTHER_TORCHES ?= 2.11.0 2.16.0

.PHONY: demo test lint test-versions

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fxstruct

test-versions:
	set -e; for torch in $(OTHER_TORCHES); do $(MAKE) test TORCH=$$torch VENV=.venv-$$torch; done

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install torch==$(TORCH)
	touch $@

$(VENV)/.demo $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(BIN)/python -m pip install torch==$(TORCH) --editable ".[$*]"
	touch $@
