PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TEST_WORKERS ?= 2
# Tests start many processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE
SERVICE_TESTS ?= tests/services
# A little of everything that goes through another library.
QUICK_TESTS := tests/cli/test_commands.py tests/cluster/test_executor.py tests/io/readers \
	tests/jobs/apply/test_network.py tests/report tests/storage
# napari is large, so it has an environment of its own. The pointer moves on a display of its own.
ON_DESKTOP := SEPDASK_DESKTOP=1 xvfb-run --auto-servernum --server-args="-screen 0 1400x900x24" \
	.venv-viewer/bin/python

.PHONY: demo reference test test-quick test-oldest test-services test-viewer screenshots lint
.DELETE_ON_ERROR:

demo: $(VENV)/.installed
	$(BIN)/sepdask demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest --numprocesses $(TEST_WORKERS) --dist loadfile $(TESTS)

# As root. The namespace has only loopback, so no server can reach anything, or be reached.
test-services: $(VENV)/.installed-test $(VENV)/.installed-cloud $(VENV)/.installed-hpc
	SEPDASK_SERVICES=1 unshare --net sh -c 'ip link set lo up && $(BIN)/python -m pytest --show-capture=stderr $(SERVICE_TESTS)'

# .ci/install-desktop installs the system's part.
test-viewer: .venv-viewer/.installed
	$(ON_DESKTOP) -m pytest tests/viewer/test_window.py tests/viewer/test_web.py
	$(ON_DESKTOP) -m benchmarks.viewer.painting

screenshots: .venv-viewer/.installed
	$(ON_DESKTOP) -m benchmarks.viewer.tutorial

.venv-viewer/.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-viewer
	$(BIN)/uv pip install --quiet --python .venv-viewer --editable '.[test,napari,web]' napari-ome-zarr
	touch $@

test-quick:
	$(MAKE) test TESTS="$(QUICK_TESTS)"

# Old libraries call what their own dependencies have since deprecated.
test-oldest: export PYTEST_ADDOPTS = -W ignore::DeprecationWarning -W ignore::FutureWarning
test-oldest: .venv-oldest/.pinned
	$(MAKE) test-quick VENV=.venv-oldest

.venv-oldest/.pinned: pyproject.toml .ci/lower_bounds.py | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/python .ci/lower_bounds.py >.venv-oldest/pins.txt
	$(BIN)/uv pip install --quiet --python .venv-oldest --requirement .venv-oldest/pins.txt --editable '.[test]'
	touch $@ $(addprefix .venv-oldest/.installed-,test cloud hpc)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

reference: $(VENV)/.installed
	$(BIN)/python docs/generate_reference.py

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("sepdask needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@ $(VENV)/.installed
