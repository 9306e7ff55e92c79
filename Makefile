PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test slow parity soak lint docs bench gpu-check third-party huggingface deepspeed conda-hangs newest

setup: $(READY)

# pip would compile on one core. Some packages have files for a newer Python, which fail to compile and do no harm.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt torch -e ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib lightning_nanwatch tests || true
	touch $@

demo: $(READY)
	$(BIN)/nanwatch demo

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m "not slow and not parity and not soak"

slow: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m slow

parity: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m parity

soak: $(READY)
	$(BIN)/python -m pytest -q -m soak

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks.step_time
	$(BIN)/python -m benchmarks.start_up
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.idle_time

# This installs nothing, so that it needs no network. PYTHON must have the package's dependencies and its `gpu-check` extra.
gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# torchvision works only with the torch that it was built for, so these models get an environment of their own.
third-party: $(VENV)-third-party/.ready
	$(VENV)-third-party/bin/python -m pytest -q tests/third_party/test_models.py

$(VENV)-third-party/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -e ".[third-party]"
	touch $@

# torchmetrics imports transformers wherever it is installed, which would slow every other test.
huggingface: $(VENV)-huggingface/.ready
	$(<D)/bin/python -m pytest -q tests/third_party/test_huggingface.py

$(VENV)-huggingface/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -c constraints.txt torch -e ".[huggingface]"
	touch $@

DEEPSPEED ?= 0.16.9

deepspeed: $(VENV)-deepspeed-$(DEEPSPEED)/.ready
	PATH="$(abspath $(<D))/bin:$$PATH" $(<D)/bin/python -m pytest -q tests/third_party/test_deepspeed.py

$(VENV)-deepspeed-%/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -c constraints.txt torch -e . pytest pytest-timeout deepspeed==$*
	touch $@

# conda-forge's Python lacks functions that other builds have, such as os.memfd_create.
CONDA ?= micromamba

conda-hangs: $(VENV)-conda/.ready
	$(<D)/bin/python -m pytest -q -n 2 tests/liveness tests/job tests/comm

$(VENV)-conda/.ready: pyproject.toml constraints.txt
	$(CONDA) create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge python=3.11 pip
	$(@D)/bin/python -m pip install --quiet -c constraints.txt torch -e . pytest pytest-timeout pytest-xdist
	touch $@

# This leaves out constraints.txt, so that pip takes the newest torch.
newest:
	$(PYTHON) -m venv $(VENV)-newest
	$(VENV)-newest/bin/python -m pip install --quiet --upgrade torch -e ".[dev]"
	$(VENV)-newest/bin/python -m pytest -q -n 2 -m "not soak"
