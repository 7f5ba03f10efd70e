PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

PEERS ?= .peers

.PHONY: install demo test lint benchmark gpu

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/fedseg demo --out runs/demo

# Each worker gets one thread. There is one more worker than cores, since many tests wait for their subprocesses.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $$(($$(nproc) + 1)) --maxprocesses 8 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(PEERS)/installed: benchmarks/speed/peers.txt constraints.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	$(PEERS)/bin/python -m pip install --quiet --no-deps nnunetv2==2.9.2 dynamic-network-architectures==0.4.6
	touch $@

# See docs/speed.md for DATA and OPTIONS.
benchmark: install $(PEERS)/installed
	$(BIN)/python -m benchmarks.speed $(DATA) --peers $(PEERS) $(OPTIONS)

# Every GPU test and GPU row.
gpu: install $(PEERS)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 tests/gpu
	$(BIN)/python -m benchmarks.speed $(DATA) --peers $(PEERS) --rows gpu gpu_peers gpu_auto gpu_prediction $(OPTIONS)
