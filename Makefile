# Every target sets up what it needs, in .venv and .tools.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-oldest matrix lint benchmarks java s3 jars

demo: java
	@$(BIN)/python scripts/demo.py

test: $(VENV)/.test java
	$(BIN)/pytest -q -m "not slow"

test-slow: $(VENV)/.test $(VENV)/.peers java s3
	$(BIN)/pytest -q -m slow

# The lower bounds of pyproject.toml, and so Spark 3.5, on the oldest Python.
test-oldest: .venv-oldest/.ready jars s3
	.venv-oldest/bin/pytest -q -m "not slow" tests/bridge

matrix: .venv-oldest/.ready .venv-newest/.ready
	.venv-oldest/bin/pytest -q -m "not slow"
	.venv-newest/bin/pytest -q -m "not slow"

.venv-oldest/.ready: pyproject.toml
	scripts/get-python.sh $(@D) 3.11 && $(@D)/bin/python scripts/lower_bounds.py > $(@D)/bounds.txt
	$(@D)/bin/pip install -q -c $(@D)/bounds.txt -e '.[test]' && scripts/get-java.sh $(@D) && touch $@

.venv-newest/.ready: pyproject.toml
	scripts/get-python.sh $(@D) 3.13
	$(@D)/bin/pip install -q -e '.[test]' && scripts/get-java.sh $(@D) && touch $@

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy can't follow the editable install's import hook, so it gets the installed layout as links.
	@mkdir -p build/typing/tensorspan && for name in bridge models jobs; do ln -sfn ../../../$$name build/typing/tensorspan/$$name; done
	MYPYPATH=build/typing $(BIN)/mypy -p tensorspan.bridge -p tensorspan.models -p tensorspan.jobs

java: $(VENV)/.run
	@scripts/get-java.sh $(VENV)

jars:
	@scripts/get-jars.sh .tools/jars

s3:
	@command -v weed >/dev/null || test -x .tools/s3/bin/weed || scripts/conda-install.sh .tools/s3 seaweedfs \
		|| echo "No SeaweedFS, so the S3 tests will skip. Put weed on PATH, or install micromamba."

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tensorspan needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[spark,train]' && touch $@

$(VENV)/.test: $(VENV)/.run
	$(BIN)/pip install -q -e '.[test,lint]' && touch $@

# The peers of the slow tests and the benchmarks. The library itself never imports them.
$(VENV)/.peers: $(VENV)/.test
	$(BIN)/pip install -q grain torch==2.13.0 && touch $@

# FRAPPE names a folder with that data set, which may not be passed on.
benchmarks: $(VENV)/.peers java
	for name in convert memory read features step job workers checkpoint; do $(BIN)/python benchmarks/$$name.py || exit; done
	$(if $(FRAPPE),$(BIN)/python benchmarks/accuracy.py "$(FRAPPE)",@echo "For the accuracy table, add FRAPPE=FOLDER.")
