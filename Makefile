# Every target sets up what it needs in .venv.
PYTHON ?= python3
export OLDEST_PYTHON ?= python3.10
export NEWEST_PYTHON ?= python3.15
BIN := $(CURDIR)/.venv/bin
# Where Debian's ccache is installed, builds for other Pythons and folders share their objects.
export PATH := $(BIN):/usr/lib/ccache:$(PATH)
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
# Few of the peers' modules are ever imported, so bytecode is cached on first use instead.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

CYTHON_FILES := $(shell find pyembed -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi')
KERNEL_FILES := $(shell find pyembed -name '*.[ch]')
C_FILES := $(KERNEL_FILES) $(shell find tests tools -name '*.[ch]')

# More arguments for pytest or checkkernels.
ARGS ?=
# What `make bench-compare` compares.
BASE ?= main
HEAD ?= HEAD
BENCH ?= Short
FACTOR ?= 1.25
ROUNDS ?= 6
COMMITS ?= main~3..main

.PHONY: demo build kernels checkkernels test test-all test-slow sanitize fuzz lint format docs clean
.PHONY: bench bench-check bench-compare bench-site
# Two installs into one environment must not overlap. The build itself uses every core.
.NOTPARALLEL:

demo: .venv/built
	$(BIN)/python examples/demo.py
	$(BIN)/python examples/train_recommender.py

build: .venv/built

# Needs no package, so it can run while those are installed.
kernels:
	PYTHONPATH=tools $(PYTHON) -c 'import kernel_build as k; k.build(k.Compiler().units())'

checkkernels:
	$(PYTHON) tools/checkkernels.py $(ARGS)

test: .venv/built
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal $(ARGS)

test-all: test test-slow sanitize

test-slow: .venv/peers .venv/tools .venv/built
	$(BIN)/pytest --slow -m slow $(ARGS)

sanitize: .venv/built
	tools/sanitize.sh $(BIN)/python $(ARGS)

fuzz: .venv/built
	FUZZ_EXAMPLES=$(or $(EXAMPLES),10000) $(BIN)/pytest $(wildcard tests/*/test_*fuzz*.py)

lint: .venv/peers .venv/tools .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(CYTHON_FILES)
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/mypy

format: .venv/tools
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_FILES)

docs: .venv/tools
	$(BIN)/mkdocs build
	@echo 'To see it: $(BIN)/python -m http.server --bind 127.0.0.1 -d build/site'

bench: .venv/peers .venv/tools .venv/built
	$(BIN)/python tools/benchmark.py --peers

ASV = cd asv_bench && $(BIN)/asv

# asv starts a process for each case, so it runs a sample and the runner takes all of them.
bench-check: .venv/peers .venv/asv
	$(ASV) check -E existing
	$(ASV) run -E existing --quick --show-stderr --dry-run --bench 'footprint|gather.Short'
	$(BIN)/python tools/benchmark.py --tag-filter all --rounds 1

bench-compare: .venv/asv
	$(ASV) continuous --factor $(FACTOR) --attribute rounds=$(ROUNDS) --bench '$(BENCH)' $(BASE) $(HEAD)

bench-site: .venv/asv
	$(ASV) run --skip-existing-successful --bench '$(BENCH)' --bench footprint $(COMMITS)
	$(ASV) publish
	@echo 'To see it: $(BIN)/python -m http.server --bind 127.0.0.1 -d asv_bench/.asv/html'

clean:
	rm -rf .venv build asv_bench/.asv *.egg-info
	find pyembed -name '*.so' -delete

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# The build's own packages stay in the environment, for the rebuilds below.
.venv/installed: pyproject.toml | .venv/pyvenv.cfg
	$(INSTALL) --upgrade setuptools Cython
	$(INSTALL) numpy
	$(INSTALL) --no-build-isolation --check-build-dependencies --editable '.[test]'
	touch $@

.venv/built: setup.py tools/kernel_build.py $(CYTHON_FILES) $(KERNEL_FILES) | .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

.venv/tools: tools/requirements-dev.txt | .venv/pyvenv.cfg
	$(INSTALL) --requirement $<
	touch $@

# FBGEMM and TorchRec would otherwise bring in the CUDA builds.
.venv/peers: tools/requirements-peers.txt | .venv/pyvenv.cfg
	$(INSTALL) --requirement $<
	$(INSTALL) --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@

.venv/asv: .venv/tools .venv/built
	$(ASV) machine --yes > /dev/null
	touch $@
