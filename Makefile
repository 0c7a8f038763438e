PYTHON ?= python3.14
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Without bytecode files, every process that a test or a stage starts compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE
UV = .venv/bin/uv pip install --python .venv/bin/python --quiet

PYTEST = OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
	--no-loadscope-reorder

.PHONY: run test test-quick coverage lint reference pins

run: .venv/.installed ## The main job on the two synthetic studies
	@test -e .git || .venv/bin/dvc config --local core.no_scm true
	.venv/bin/dvc repro --quiet

test: .venv/.compiled-test
	$(PYTEST)

test-quick: .venv/.compiled-test
	$(PYTEST) -m "not slow"

coverage: .venv/.compiled-test ## Line coverage of the test processes, without their subprocesses
	$(PYTEST) --cov=fewsight --cov-report=term:skip-covered

reference: .venv/.installed-test
	.venv/bin/python docs/reference/generate.py

lint: .venv/.installed-test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

pins: .venv/bin/uv ## Pin the latest versions that pyproject.toml allows
	.venv/bin/uv pip compile $(COMPILE) -o requirements.txt
	.venv/bin/uv pip compile $(COMPILE) --all-extras -c requirements.txt -o requirements-test.txt

COMPILE = pyproject.toml --universal --python-version 3.14 --no-header --no-annotate --upgrade --quiet

.venv/bin/uv:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 14) and 'Set PYTHON to a Python 3.14.')"
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet uv==0.14.1

.venv/.installed: requirements.txt pyproject.toml | .venv/bin/uv
	$(UV) --compile-bytecode --requirement requirements.txt --editable .
	touch $@

.venv/.installed-test: requirements-test.txt pyproject.toml | .venv/bin/uv
	$(UV) --requirement requirements-test.txt --editable .
	touch $@ .venv/.installed

# Compiles only the modules that the tests import, and once: the workers would each compile them.
.venv/.compiled-test: .venv/.installed-test
	.venv/bin/pytest --collect-only -qq >$@.log || { cat $@.log; exit 1; }
	touch $@
