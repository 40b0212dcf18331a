# Every target installs what it needs into a virtual environment, once.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# The oldest release that fxstruct supports, and the newest that it has been tested on.
OTHER_TORCHES ?= 2.11.0 2.14.1

# The null CUDA runtime needs a CUDA 13 build of torch, of about 5 GB.
CUDA_TORCH ?= 2.11.0
CUDA_VENV ?= .venv-cuda
SIMULATED := tests/cuda/null_runtime/run $(CUDA_VENV)/bin/python

.PHONY: demo test test-long lint types sweep test-versions test-cuda gpu gpu-rehearsal race

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-long: $(VENV)/.test
	$(BIN)/python -m pip install torch==$(TORCH) deepspeed bitsandbytes
	$(BIN)/python -m pytest -n 2 --dist worksteal -m long

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) types

# mypy names a module by its folder, so it reads a copy that is laid out as the installed package is.
types:
	rm -rf build/types && mkdir -p build/types && cp -Rp fxstruct build/types && cp -Rp passes build/types/fxstruct
	cd build/types && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache -p fxstruct

# Hours: torch's operators and modules through each entry point, then generated programs.
sweep: $(VENV)/.test
	$(BIN)/python -m tests.sweeps region limit backend
	$(BIN)/python -m tests.programs 20000
	$(BIN)/python -m tests.habits 10000
	$(BIN)/python -m tests.deferred.sweep
	$(BIN)/python -m tests.deferred.programs 20000
	$(BIN)/python -m tests.architectures

test-versions:
	set -e; for torch in $(OTHER_TORCHES); do $(MAKE) test TORCH=$$torch VENV=.venv-$$torch; done

test-cuda: $(CUDA_VENV)/.cuda
	$(SIMULATED) -m pytest -m "cuda or cuda_memory" --continue-on-collection-errors

# By the modelled clock. For one job and race:  make race RACE="lora_4k_4090 --races liger"
race: $(CUDA_VENV)/.cuda
	$(SIMULATED) -m benchmarks.race $(RACE)

# This one installs nothing.
gpu:
	$(PYTHON) -m tests.cuda.on_gpu

gpu-rehearsal: $(CUDA_VENV)/.cuda
	$(SIMULATED) -m tests.cuda.on_gpu --seconds 3600

# As on a typical GPU machine, fxstruct itself is not installed here.
$(CUDA_VENV)/.cuda:
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install torch==$(CUDA_TORCH) transformers peft liger-kernel diffusers timm bitsandbytes torchao psutil hypothesis matplotlib pytest pytest-xdist
	touch $@

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install torch==$(TORCH)
	touch $@

$(VENV)/.demo $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(BIN)/python -m pip install torch==$(TORCH) --editable ".[$*]"
	touch $@
