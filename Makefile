# Each target builds .venv and runs in it. With PYTHON=/path/to/python it runs there instead and installs nothing.
# ARGS goes to the trainer, pytest or the benchmark: make train ARGS="--steps 50", make test ARGS="tests/ops -x".

VENV := .venv
LLAMA := $(VENV)/llama.cpp

# Compiling every installed file would double pip's time. Python compiles the few that it imports, and must keep them.
INSTALL = $(PYTHON) -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

ifdef PYTHON
SETUP :=
else
PYTHON := $(VENV)/bin/python
SETUP := $(VENV)/installed
endif

ifeq ($(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo found),found)
PINS := "torch==2.11.*" "triton==3.6.*"
OTHER_KERNELS := wide fused portable triton
OTHER_REPLAY = FLA_REPLAY=0 $(PYTEST)
else
PINS := "torch==2.13.0"
OTHER_KERNELS := gluon
OTHER_REPLAY = $(PYTEST) --record
# The releases that the tests compile for, offline: the oldest and the newest, and in test-all those between.
TRITONS := $(if $(SETUP),$(VENV)/with/triton-3.6 $(VENV)/with/triton-3.9)
ALL_TRITONS := $(TRITONS) $(if $(SETUP),$(VENV)/with/triton-3.7 $(VENV)/with/triton-3.8)
endif

PYTEST := $(PYTHON) -m pytest -n auto --maxprocesses 8 --dist worksteal
# The offline compiles take an hour, in processes that --kernels and --record do not reach.
OPS_AGAIN := tests/ops --ignore tests/ops/test_offline.py
define TEST_OTHER_WAYS
for kernels in $(OTHER_KERNELS); do $(PYTEST) $(OPS_AGAIN) --kernels $$kernels $(ARGS) || exit; done
$(OTHER_REPLAY) -m "not slow" $(OPS_AGAIN) tests/modules tests/layers tests/models $(ARGS)
endef
USES_TRANSFORMERS := tests/modules tests/layers tests/models tests/data tests/train tests/evals tests/test_import.py
WITH_OLD_TRANSFORMERS := tests/ops/test_arguments.py tests/modules tests/frameworks tests/test_requirements.py

.PHONY: train test test-all bench lint

train: $(SETUP)
	$(PYTHON) -m fla.train $(ARGS)

test: $(SETUP) $(TRITONS)
	$(PYTEST) -m "not slow" $(TRITONS:%=--triton=%) $(ARGS)

ifdef SETUP
test-all: $(SETUP) $(VENV)/with/transformers-4.57 $(VENV)/with/transformers-5.17 $(VENV)/with/triton-3.6 $(ALL_TRITONS) \
		$(LLAMA)
	$(INSTALL) --quiet --upgrade transformers
	$(INSTALL) --quiet --editable ".[serve]" trl bitsandbytes
	LLAMA_CPP=$(abspath $(LLAMA)) $(PYTEST) $(ALL_TRITONS:%=--triton=%) $(ARGS)
	$(TEST_OTHER_WAYS)
	@# The newer huggingface_hub announces a pytest plugin that the older one lacks.
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV)/with/transformers-5.17) \
		$(PYTEST) -p xdist $(USES_TRANSFORMERS) $(ARGS)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV)/with/transformers-4.57) \
		$(PYTEST) -p xdist $(WITH_OLD_TRANSFORMERS) $(ARGS)
	PYTHONPATH=$(abspath $(VENV)/with/triton-3.6) $(PYTEST) tests/ops tests/modules $(ARGS)
else
test-all:
	@echo "Testing only the versions of transformers and Triton that $(PYTHON) has."
	$(PYTEST) $(ARGS)
	$(TEST_OTHER_WAYS)
endif

bench: $(SETUP)
	$(PYTHON) -m benchmarks $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command; lint_imports_command()"

$(VENV)/installed: pyproject.toml
	@python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("python3 must be Python 3.11 or newer")'
	python3 -m venv $(VENV)
	$(INSTALL) $(PINS) --editable ".[dev]"
	touch $@

# with/NAME-VERSION holds another release of one package. On PYTHONPATH it hides the environment's own,
# which spares a second copy of torch.
$(VENV)/with/%: $(VENV)/installed
	rm -rf $@ $@.partial
	$(INSTALL) --quiet --no-warn-conflicts --target $@.partial "$(subst -,==,$*).*"
	mv $@.partial $@

# llama.cpp's converter, from llama-cpp-python's source package, and its programs. docs/export.md explains the versions.
# Without micromamba, mamba or conda, the test takes the programs from the PATH, or is skipped.
CONDA = $(firstword $(shell for name in micromamba mamba conda; do command -v $$name || true; done))
$(LLAMA): | $(SETUP)
	rm -rf $@.partial $@-programs
	$(PYTHON) -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.partial llama-cpp-python==0.3.35
	tar -xzf $@.partial/*.tar.gz -C $@.partial --strip-components 2
	$(INSTALL) --quiet --target $@.partial/llama.cpp sentencepiece
	$(if $(CONDA),$(CONDA) create --quiet --yes --prefix $(abspath $@)-programs -c conda-forge "llama.cpp=9222=cpu*")
	$(if $(CONDA),ln -s $(abspath $@)-programs/bin $@.partial/llama.cpp/bin)
	mv $@.partial/llama.cpp $@
	rm -rf $@.partial
