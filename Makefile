PYTHON ?= python3
PIP = -m pip install --quiet --constraint constraints.txt

.PHONY: demo test

demo: .venv-demo/installed
	.venv-demo/bin/tunekit run lora_single_device --config smollm2_135m_lora

test: .venv-test/installed
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports
	.venv-test/bin/pytest

.venv-test/installed: EXTRAS = [dev]
.venv-%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.$(EXTRAS)'
	touch $@
