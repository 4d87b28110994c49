# Needs only Python 3.11 or later. Choose another interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
PYTEST_FLAGS ?= --numprocesses=auto --maxprocesses=4 --dist=worksteal
BIN := .venv/bin
# pip compiles no module ahead of time, so Python must keep those that it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-slow test-all test-installs lint docs reference install

quickstart: install
	$(BIN)/python -m experiments.train --config configs/quickstart.py

test: install
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

test-slow: install
	$(BIN)/python -m pytest -m slow $(PYTEST_FLAGS)

test-all: install
	$(BIN)/python -m pytest -m "" $(PYTEST_FLAGS)

test-installs: .venv-uv/installed
	.venv-uv/bin/python .ci/installs.py

# uv installs in seconds what takes pip a minute. The checks use it to fill their environments.
.venv-uv/installed:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet --disable-pip-version-check uv==0.14.0 packaging
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Builds the manual as a site, in build/site. Any warning, such as a broken link, is an error.
docs: .venv/installed-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --nitpicky --fresh-env --conf-dir docs/site . build/site
	@echo Open build/site/docs/index.html

# Updates the list of promised names, the reference, and the figures of the results pages.
reference: .venv/installed-docs
	$(BIN)/python -m tests.releases.surface $(SURFACE_FLAGS)
	$(BIN)/python -m docs.site.results
	$(BIN)/python -m docs.site.reference

.venv/installed-docs: .venv/installed docs/site/requirements.txt
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements.txt -r docs/site/requirements.txt
	touch $@

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -r requirements.txt -e .
	touch $@
