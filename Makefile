PYTHON ?= python3
BIN := .venv/bin
EXTRAS := train,images,browser,ray,baseline,dev
PACKAGES := common store sandbox models agent evals training viewer cli

.PHONY: install demo test test-full lint bench sandbox starter constraints docs bytecode

install: .venv/.installed

# torch goes first and pinned: a bare requirement can resolve to a newer build that is several GB larger.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0
	PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

# Resolves the extras together with vLLM, which installs nothing, and keeps the packages that `install` takes.
constraints: install
	{ head -n 2 constraints.txt; printf 'torch==2.13.0\nvllm==0.32.0\n' \
		| $(BIN)/uv pip compile --quiet --no-header --no-annotate --extra $(EXTRAS) pyproject.toml - \
		| grep -iFw "$$($(BIN)/pip list --format freeze | cut -d= -f1 | tr _. --)"; } > constraints.new
	mv constraints.new constraints.txt

docs: install
	$(BIN)/python scripts/write_reference.py

sandbox:
	@sh scripts/install-bubblewrap.sh

demo: install sandbox
	$(BIN)/ctxagent solve examples/mastermind examples/mastermind-issue.md --set model.seed=0

# Trains the starter policy again and puts it in the package. Run it again to resume.
# Rollouts end with the edit, so the limits that `solve` uses are those of the warm start.
starter: install sandbox
	$(BIN)/ctxagent train --preset starter --out build/warm-start
	$(BIN)/ctxagent train --preset cpu --model build/warm-start --out build/starter
	cd build/starter && cp adapter_* ../warm-start/policy.toml training.json README.md ../../models/starter/

# mypy finds a package by its folders, so it gets links laid out like the installed one.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .types/ctxagent
	for package in $(PACKAGES); do ln -sfn ../../$$package .types/ctxagent/$$package; done
	$(BIN)/mypy -p ctxagent
	$(BIN)/lint-imports

# The tests start the command hundreds of times, and Python may be told to write no bytecode by itself.
bytecode: install
	$(BIN)/python -m compileall -q $(PACKAGES)

test: lint sandbox bytecode
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-full: sandbox bytecode
	$(BIN)/pytest -m full

bench: sandbox bytecode
	$(BIN)/python benchmarks/peer_speed.py $(REPO) build/bench
	$(BIN)/python benchmarks/sandbox_speed.py $(REPO)
	$(BIN)/python benchmarks/large_changes.py
