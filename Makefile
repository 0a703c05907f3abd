PYTHON ?= python3
BIN := .venv/bin
PACKAGES := store sandbox agent evals training viewer cli

.PHONY: install demo test test-full lint bench sandbox

install: .venv/.installed

# torch goes first and pinned: a bare requirement can resolve to a newer build that is several GB larger.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --editable ".[train,ray,baseline,dev]"
	touch $@

sandbox:
	@sh scripts/install-bubblewrap.sh

# Exit code 1 means that the run ended without a proof, which is usual for a model this small.
demo: install sandbox
	$(BIN)/ctxagent solve examples/temperature examples/temperature-issue.md --max-steps 8 || [ $$? -eq 1 ]

# mypy finds a package by its folders, so it gets links laid out like the installed one.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .types/ctxagent
	for package in $(PACKAGES); do ln -sfn ../../$$package .types/ctxagent/$$package; done
	$(BIN)/mypy -p ctxagent
	$(BIN)/lint-imports

test: lint sandbox
	$(BIN)/pytest --numprocesses 2

test-full: install sandbox
	$(BIN)/pytest -m full

bench: install sandbox
	$(BIN)/python benchmarks/sandbox_speed.py $(REPO)
