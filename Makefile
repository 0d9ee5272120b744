PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install -q
HTTP ?= 127.0.0.1:8080
FACES ?= .cache/faces
export STANDOFF_MODELS := $(CURDIR)/.cache/models

.PHONY: setup demo console test lint proto weights cohort-centroids calibrate false-alarms lowest lock bench accuracy ablations soak

.venv/.serving: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) -e '.[cpu]'
	touch $@

.venv/.training: .venv/.serving
	$(PIP) -e '.[cpu,train,postgres,dev]'
	touch $@

.cache/.fetched: | .venv/.serving
	$(BIN)/python scripts/fetch_test_data.py
	touch $@

setup: .venv/.training .cache/.fetched

demo: .venv/.serving .cache/.fetched
	$(BIN)/standoff demo .cache/faces

console: .venv/.serving .cache/.fetched
	$(BIN)/standoff demo .cache/faces --http $(HTTP)

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

proto: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto --python_out=client \
		--grpc_python_out=client --mypy_out=quiet:client --mypy_grpc_out=quiet:client \
		proto/standoff/v1/*.proto

# Rebuilds the built-in pack from the publishers' weights; see docs/models.md.
weights: setup
	$(BIN)/python -m benchmarks.weights $(LFW) $(FAIRFACE) $(CFP) $(PUJ) $(LONDON) $(ORL) $(ARGS)

# These two rewrite the built-in pack; see docs/decisions.md.
cohort-centroids: setup
	$(BIN)/python -m benchmarks.cohort_centroids $(FAIRFACE)

calibrate: setup
	$(BIN)/python -m benchmarks.calibrate $(LFW) $(FAIRFACE) $(CFP) $(PUJ) $(LONDON) $(ARGS)

false-alarms: setup
	$(BIN)/python -m benchmarks.false_alarms $(LFW) $(FAIRFACE) $(CFP) $(ARGS)

# The tests, on the lowest version of each dependency that pyproject.toml allows.
lowest: setup
	$(PIP) uv
	$(BIN)/uv pip compile -q pyproject.toml --extra cpu --extra postgres \
		--resolution lowest-direct --no-header > .cache/lowest.txt
	$(BIN)/uv venv -q --clear -p $(BIN)/python .cache/lowest
	$(BIN)/uv pip install -q -p .cache/lowest -r .cache/lowest.txt -e '.[dev]'
	.cache/lowest/bin/pytest $(or $(ARGS),--ignore tests/models/test_training.py)

# The GPU image gets the CPU image's version of each shared package, since the tests run on those.
LOCK = $(BIN)/uv pip compile -qU pyproject.toml --extra postgres --no-header --no-annotate \
	--python-version $(shell cat .python-version) --python-platform x86_64-manylinux_2_36
lock: setup
	$(PIP) uv
	$(LOCK) --extra cpu -o deploy/requirements-cpu.txt
	$(LOCK) --extra gpu -o deploy/requirements-gpu.txt --constraints deploy/requirements-cpu.txt

bench: setup
	$(BIN)/python -m benchmarks.speed $(FACES) $(ARGS)

accuracy ablations: setup
	$(BIN)/python -m benchmarks.$@ $(LFW) $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(FACES) $(ARGS)
