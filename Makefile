# Each target installs what it needs into .venv, so Python and make are enough.
PYTHON ?= python3
BIN := .venv/bin
LOCK := constraints.txt
# On each editable install, setuptools prints a box of general advice.
INSTALL := $(BIN)/python -W "ignore:Editable installation" -m pip install --quiet --constraint $(LOCK)

export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test test-core test-long lint benchmark crash-test careless install-check compat reference lock browser object-store

# One thread is quicker than many for a model this small.
demo: .venv/demo.installed
	OMP_NUM_THREADS=1 $(BIN)/python examples/digits.py

# Three processes for two cores, since many tests wait for a server, a signal or a time limit.
test: .venv/dev.installed | browser object-store
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

test-core: .venv/core.installed
	$(BIN)/python -m pytest --core --numprocesses 2 --dist worksteal $(ARGS)

test-long: .venv/dev.installed
	$(BIN)/python -m pytest -m long --numprocesses 2 $(ARGS)

benchmark: .venv/benchmark.installed | object-store
	$(BIN)/python benchmarks $(ARGS)

crash-test: .venv/dev.installed | object-store
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m crash $(ARGS)

careless: .venv/core.installed
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m careless $(ARGS)

install-check: .venv/dev.installed
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m installs $(ARGS)

compat: .venv/dev.installed | browser object-store
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m compat $(ARGS)

reference: .venv/dev.installed
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m support.reference
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m support.api

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports --no-logo

# Keeps each version that still fits pyproject.toml. ARGS="--upgrade" renews all, and ARGS="--upgrade-package NAME" one.
# uv does not read pip's settings, so name another index in UV_DEFAULT_INDEX.
lock: | $(BIN)/python
	$(INSTALL) uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group benchmark --group tools --universal --python-version 3.10 \
		--quiet --no-annotate --custom-compile-command "make lock" --output-file $(LOCK) $(ARGS)

# The report is tested in a real browser. Where there is none, root can install Debian's, as in CI.
browser:
	@(command -v "$${CHROMIUM:-chromium}" || command -v chromium-browser || command -v google-chrome \
		|| (apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends chromium)) > /dev/null \
		|| echo "The tests of the report need Chromium or Chrome. Install one, or name it in CHROMIUM."

# The mirror is tested against a real S3 server, which conda-forge has.
object-store: | $(BIN)/python
	@test -x .venv/seaweedfs/bin/weed || command -v weed > /dev/null \
		|| micromamba create --quiet --yes --prefix $(CURDIR)/.venv/seaweedfs --channel conda-forge "seaweedfs>=4.18" \
		|| echo "The tests of the mirror need SeaweedFS. Install micromamba, or put weed on the PATH."

# The stem names a dependency group of pyproject.toml. The pip of a new environment may be too old to read those.
# The lock only constrains: what a group does not need is not installed, nor are CUDA's packages beside a CPU build of torch.
.venv/%.installed: pyproject.toml setup.py $(LOCK) | $(BIN)/python
	@echo "Installing into .venv; the first time, this takes a few minutes."
	$(INSTALL) pip
	$(INSTALL) --build-constraint $(LOCK) --editable ".[all]" --group $*
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
