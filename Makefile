# Every target sets up what it needs, in .venv.
# vLLM has no build for Python 3.15. SGLang has none for 3.14, and is tested on our oldest.
PYTHON ?= $(file < .python-version)
SGLANG_PYTHON ?= 3.12
VENV := .venv
BIN := $(VENV)/bin
UV := $(VENV)/uv/bin/uv
INSTALL := $(UV) pip install --python $(BIN)/python
# SGLang needs another torch than vLLM, and so an environment of its own.
SGLANG := $(VENV)/sglang
INSTALL_SGLANG := $(UV) pip install --python $(SGLANG)/bin/python
# The tests import an engine in dozens of processes, and each would compile its source again.
unexport PYTHONDONTWRITEBYTECODE
# An environment of a Python that uv finds or fetches. pyenv shows it only the selected version,
# and stops it if that one is not installed.
environment = PYENV_VERSION=$$(cd / && { pyenv latest $(1) || pyenv version-name; } 2>/dev/null) \
	$(UV) venv --quiet --allow-existing --python $(1) $(2)

.PHONY: demo bench soak overhead test test-vllm test-sglang test-cpu test-gpu lint setup wheel clean

demo: $(VENV)/.engine
	$(BIN)/dsv41-moe demo

bench: $(VENV)/.engine
	$(BIN)/dsv41-moe bench

soak: $(VENV)/.engine
	$(BIN)/python -m tests.benchmarks.soak vllm

overhead: $(VENV)/.base
	$(BIN)/python -m tests.benchmarks.overhead

test: test-vllm test-sglang test-cpu

test-vllm: $(VENV)/.releases
	$(BIN)/pytest -m "(vllm or gpu) and not sglang"

test-sglang: $(SGLANG)/.ready
	$(SGLANG)/bin/pytest -m "sglang and not gpu"

test-cpu: $(VENV)/.base
	$(BIN)/pytest -m "not vllm and not sglang and not gpu"

test-gpu: $(VENV)/.releases $(SGLANG)/.gpu
	$(BIN)/pytest -m "gpu and not sglang" -rP
	$(SGLANG)/bin/pytest -m "gpu and sglang" -rP
	for gpu in 8.0 8.9 12.1; do AS_GPU=$$gpu $(BIN)/pytest -m gpu tests/kernels || exit; done

lint: $(VENV)/.engine
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

setup: $(VENV)/.releases $(SGLANG)/.ready

wheel: $(BIN)/python
	$(UV) build --wheel --python $(BIN)/python

clean:
	rm -rf $(VENV) dist

# In this folder, pyenv's python3 would be that of .python-version, which may not be installed.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/$(VENV)/uv"
	$(VENV)/uv/bin/pip install --quiet uv

$(BIN)/python: | $(UV)
	$(call environment,$(PYTHON),$(VENV))

$(VENV)/.base: pyproject.toml sitecustomize/dsv41_moe.pth | $(BIN)/python
	@echo "Installing torch and the test tools (about 5.5 GB, once)"
	$(INSTALL) --editable . --group test --group vllm-torch --group lint --group plots
	@touch $@

$(VENV)/.engine: $(VENV)/.base
	@echo "Installing vLLM (about 3.5 GB more, once)"
	$(INSTALL) --editable '.[vllm]' --group test --group vllm-torch
	@touch $@

# The other releases that the pins name lie apart, and borrow the installed ones' dependencies.
$(VENV)/.releases: $(VENV)/.engine Makefile
	$(INSTALL) --no-deps --target $(VENV)/releases/vllm-0.35.0 vllm==0.35.0 orjson
	$(INSTALL) --no-deps --target $(VENV)/releases/triton-3.9.0 triton==3.9.0
	@touch $@

$(SGLANG)/.ready: pyproject.toml sitecustomize/dsv41_moe.pth Makefile | $(UV)
	@echo "Installing SGLang, less its CUDA kernels (about 6 GB, once)"
	$(call environment,$(SGLANG_PYTHON),$(SGLANG))
	$(INSTALL_SGLANG) --editable . --group test --group sglang-cpu
	$(INSTALL_SGLANG) --no-deps sglang==1.0.2
	$(INSTALL_SGLANG) --no-deps --target $(SGLANG)/releases/sglang-0.5.23 sglang==0.5.23
	$(INSTALL_SGLANG) --no-deps --target $(SGLANG)/releases/sglang-1.0.1 sglang==1.0.1
	@touch $@

$(SGLANG)/.gpu: $(SGLANG)/.ready
	$(INSTALL_SGLANG) sglang==1.0.2
	@touch $@
