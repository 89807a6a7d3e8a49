# Every target sets up what it needs in .venv.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.15
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
NATIVE := setup.py pyproject.toml $(wildcard pyembed/_kernels/*.p[xy][dx] pyembed/_kernels/src/*)

# What `make bench-compare` compares.
BASE ?= main
HEAD ?= HEAD
BENCH ?= Short
FACTOR ?= 1.25
ROUNDS ?= 6
COMMITS ?= main~3..main

.PHONY: demo test test-all test-slow sanitize fuzz lint format bench bench-check bench-compare bench-site clean

demo: .venv/built
	$(BIN)/python examples/demo.py

test: .venv/built
	$(BIN)/pytest

test-all: test test-slow sanitize

test-slow: .venv/built .venv/peers .venv/tools
	OLDEST_PYTHON=$(OLDEST_PYTHON) NEWEST_PYTHON=$(NEWEST_PYTHON) $(BIN)/pytest --slow tests/slow

sanitize: .venv/built
	tools/sanitize.sh $(BIN)/python

fuzz: .venv/built
	FUZZ_EXAMPLES=$(or $(EXAMPLES),10000) $(BIN)/pytest tests/test_fuzz.py

C_FILES = $(wildcard pyembed/_kernels/src/* tests/native/*.[ch] tools/*.c)

lint: .venv/peers .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint pyembed/_kernels/*.pyx pyembed/_kernels/*.pxd
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/mypy

format: .venv/tools
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_FILES)

bench: .venv/built .venv/peers .venv/tools
	$(BIN)/python tools/benchmark.py --peers

ASV = cd asv_bench && $(BIN)/asv

bench-check: .venv/asv
	$(ASV) check -E existing
	$(ASV) run -E existing --quick --show-stderr --dry-run --bench 'footprint|scalar'

bench-compare: .venv/asv
	$(ASV) continuous --factor $(FACTOR) --attribute rounds=$(ROUNDS) --bench '$(BENCH)' $(BASE) $(HEAD)

bench-site: .venv/asv
	$(ASV) run --skip-existing-successful --bench '$(BENCH)' --bench footprint $(COMMITS)
	$(ASV) publish
	@echo 'To see it: $(BIN)/python -m http.server --bind 127.0.0.1 -d asv_bench/.asv/html'

clean:
	rm -rf .venv build asv_bench/.asv *.egg-info pyembed/_kernels/*.so

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/built: $(NATIVE) | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

.venv/tools: tools/requirements-dev.txt | .venv/built
	$(BIN)/pip install --quiet --requirement $<
	touch $@

# FBGEMM and TorchRec would otherwise bring in the CUDA builds.
.venv/peers: tools/requirements-peers.txt | .venv/built
	$(BIN)/pip install --quiet --requirement $<
	$(BIN)/pip install --quiet --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@

.venv/asv: .venv/tools .venv/built
	$(ASV) machine --yes > /dev/null
	touch $@
