# Each target installs what it needs into $(VENV), and nothing anywhere else.
PYTHON ?= python3
VENV ?= .venv
BIN = $(abspath $(VENV))/bin
# Python compiles what it imports, which is a small part of what pip would compile. It must be
# allowed to keep that, or every process that the tests start would compile it again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = "$(BIN)/python" -m pip install --quiet --no-compile --editable

.PHONY: demo test test-all quick lint docs clean

demo: $(VENV)/has-demo
	"$(BIN)/python" examples/demo.py

test: $(VENV)/has-test
	PATH="$(BIN):$$PATH" ci/test.sh -m "not slow" $(ARGS)

test-all: $(VENV)/has-test
	PATH="$(BIN):$$PATH" ci/test.sh $(ARGS)

# Rules, plans, labels and refusals: what needs no cluster and few compiled kernels.
QUICK = tests/planner tests/rules tests/explanation tests/compat/test_contracts.py \
	tests/api/test_refusals.py tests/cli/test_syntax.py tests/labels/test_attributes.py \
	tests/operators/test_known_values.py
quick: $(VENV)/has-test
	PATH="$(BIN):$$PATH" ci/test.sh $(QUICK) $(ARGS)

lint: $(VENV)/has-lint
	PATH="$(BIN):$$PATH" ci/lint.sh

docs: $(VENV)/has-docs
	"$(BIN)/mkdocs" build --strict

clean:
	rm -rf .venv build dist site demo-output

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("dask-sidr needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-test: setup.cfg | $(VENV)/pyvenv.cfg
	$(INSTALL) ".[test,demo,fits,grib,icechunk,polygons,references,s3,tables]"
	touch $@

$(VENV)/has-%: setup.cfg | $(VENV)/pyvenv.cfg
	$(INSTALL) ".[$*]"
	touch $@
