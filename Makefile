PYTHON ?= python3
PIP = -m pip install --quiet --constraint constraints.txt

.PHONY: demo gpu lint quick reference test

demo: .venv-demo/installed
	.venv-demo/bin/tunekit run lora_single_device --config smollm2_135m_lora

lint: .venv-test/installed
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

quick: lint
	OMP_NUM_THREADS=1 .venv-test/bin/pytest -n 2 $$(grep -rl 'pytest.mark.quick' tests --include 'test_*.py')

test: lint .venv-llama .venv-ollama
	PATH="$$PATH:$(CURDIR)/.venv-llama/bin:$(CURDIR)/.venv-ollama/bin" OMP_NUM_THREADS=1 .venv-test/bin/pytest -n 2

# Writes configs/defaults.yaml and the reference's tables of keys from tunekit/config/settings.py.
reference: .venv-test/installed
	.venv-test/bin/python docs/generate.py

# Each call works for eight minutes and goes on where the last one stopped; ARGS=--help says more.
# `make gpu PYTHON=python` installs nothing, and runs in that Python's environment.
GPU_VENV = $(if $(filter file,$(origin PYTHON)),.venv-test)
gpu: $(GPU_VENV:%=%/installed)
	$(if $(GPU_VENV),$(GPU_VENV)/bin/python,$(PYTHON)) benchmarks/gpu.py $(if $(RESULTS),--results "$(RESULTS)") $(ARGS)

# The GGUF tests run llama.cpp and Ollama, and are skipped where those are missing.
# Each has its own environment: Ollama crashes beside llama.cpp's ggml libraries.
.venv-llama: PACKAGE = llama.cpp=9222=cpu*
.venv-ollama: PACKAGE = ollama=0.24.0=cpu*
.venv-llama .venv-ollama:
	if command -v micromamba; then micromamba create -y -q -p $(CURDIR)/$@ -c conda-forge '$(PACKAGE)' || true; fi

.venv-test/installed: EXTRAS = [dev]
.venv-%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.$(EXTRAS)'
	touch $@
