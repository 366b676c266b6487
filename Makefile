# Every target sets up .venv first. A torch that $(PYTHON) already has is used, never replaced.
PYTHON ?= $(shell python3 tools/pick_python.py)
TORCH ?= torch==2.13.0

BIN := .venv/bin
READY := .venv/.ready
READY_03 := .venv-0.3/.ready

# With no bytecode cache, each of the many processes that a job starts compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest pytest-0.3 lint test-labs simulate soak upstream-patch

demo: $(READY)
	rm -rf outputs/demo
	$(BIN)/torchtitan-monarch train demo
	$(BIN)/torchtitan-monarch status outputs/demo

test: $(READY)
	@$(MAKE) --no-print-directory --jobs 2 pytest lint pytest-0.3

# Three workers and the run on 0.3 fill two cores, because a test's job often waits.
pytest: $(READY)
	$(BIN)/python -m pytest --numprocesses 3 --dist loadgroup --durations 10

# The tests of TorchTitan 0.3, and the main tests again.
pytest-0.3: $(READY_03)
	.venv-0.3/bin/python -m pytest -m "(main or titan03) and not lab" --durations 10

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-labs: $(READY)
	$(BIN)/python -m pytest -m lab tests/labs

simulate: COUNT ?= 1000000
simulate: $(READY)
	$(BIN)/python tests/sim/simulate.py $(if $(SEED),--seed $(SEED)) --count $(COUNT)

soak: SEED ?= 0
soak: COUNT ?= 400
soak: $(READY)
	$(BIN)/python tests/soak/soak.py --seed $(SEED) --count $(COUNT) $(if $(JOB),--job $(JOB)) $(if $(METHOD),--method $(METHOD))

upstream-patch: $(READY)
	$(BIN)/python tools/upstream_patch.py build/torchtitan-monarch.patch

$(READY): pyproject.toml
	$(PYTHON) tools/make_venv.py .venv "$(TORCH)"
	touch $@

$(READY_03): $(READY) tools/layer_venv.py
	$(BIN)/python tools/layer_venv.py .venv-0.3
	touch $@
