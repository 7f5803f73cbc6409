# Every target sets up what it needs in .venv/. It takes Rust, a C++ compiler, make and Python.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
VENDOR := $(VENV)/vendor
# Once the twin is there, builds keep the Ascend executor, so that none has to start afresh.
FEATURES = $(if $(wildcard $(VENV)/lib/libshmem_ops_twin.so),--features ascend)
STAND_IN := $(VENV)/lib/libstand_in_npu.so
CXX_SOURCES = $(shell git ls-files '*.cpp' '*.h' '*.hpp')

export PIP_QUIET := 1
export MATURIN_NO_MISSING_BUILD_BACKEND_WARNING := 1
export VIRTUAL_ENV := $(VENV)
export PYO3_PYTHON := $(BIN)/python
export LIBCLANG_PATH ?= $(VENV)/lib/libclang.so
# UCX's headers, and the library to fall back on if the system has none. Tests always use it.
UCX := $(VENDOR)/libucx
build: export UCX_HOME_PATH ?= $(UCX)
wheel: export UCX_INCLUDE_DIR ?= $(UCX)/include
twin lint test-rust test-python test-npu soak: export UCX_HOME_PATH = $(UCX)
export PATH := $(BIN):$(PATH)
# Cargo and CMake count their own jobs.
unexport MAKEFLAGS MFLAGS
# Python compiles the few modules that are used, once, and pip none.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo bench soak test build twin lint format
.PHONY: system-packages test-when-idle
.PHONY: test-rust test-neon test-python test-npu test-install test-releases wheel

demo: build
	$(BIN)/shmem-ops demo

bench: build
	$(BIN)/shmem-ops bench

# A million calls and hundreds of kills, so it is not part of `make test`.
soak: twin $(VENV)/.test-tools
	$(BIN)/python tests/soak.py

# Two jobs, as installing and linking each leave a core idle.
BOTH = $(MAKE) --jobs 2 --output-sync=line --no-print-directory
test:
	$(BOTH) test-rust $(STAND_IN) lint system-packages
	$(BOTH) test-python test-when-idle

# Tests with deadlines mostly sleep. These take the time that they leave, and never delay them.
test-when-idle:
	chrt --idle 0 $(MAKE) --no-print-directory test-tch test-neon

system-packages:
	tests/install-system-packages.sh

build: $(VENV)/.build-tools $(VENV)/lib/libclang.so | $(UCX)
	$(BIN)/maturin develop --release --quiet $(FEATURES)

# The package, and the host model of the NPU that SHMEM_OPS_BACKEND=twin runs on.
twin: $(VENV)/.build-tools $(VENV)/lib/libclang.so $(VENDOR)/.headers
	$(BIN)/cmake -S kernels/ascend -B $(VENV)/twin --log-level=WARNING \
	  -DPLATFORM=$(CURDIR)/tests/ascend/twin/twin.cmake -DCMAKE_INSTALL_PREFIX=$(VENV) \
	  -DCATLASS_HOME_PATH=$(or $(CATLASS_HOME_PATH),$(VENDOR)/catlass) \
	  -DACL_INCLUDE=$(VENDOR)/torch_npu/include
	$(BIN)/cmake --build $(VENV)/twin --parallel 2 --target install -- --quiet
	$(BIN)/maturin develop --release --quiet --features ascend

wheel: $(VENV)/.wheel-tools $(VENV)/lib/libclang.so | $(UCX)
	torch-ext/wheel.sh

lint: $(VENV)/.test-tools $(VENV)/lib/libclang.so $(VENDOR)/.headers
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --features shmem-torch/ascend --quiet -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/mypy

format: $(VENV)/.test-tools
	cargo fmt --all
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)

# These also show that Cargo alone can build the crates where there is no UCX.
test-tch example-rust: export UCX_HOME_PATH = /nonexistent

test-rust: $(VENV)/lib/libclang.so $(VENDOR)/.headers
	cargo test --workspace --exclude shmem-torch --exclude shmem-ascend --quiet

test-neon: $(VENV)/.build-tools
	kernels/cpu/test-neon.sh

# torch's own package holds the libtorch that tch builds against and loads.
LIBTORCH = $(shell $(BIN)/python -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)")
WITH_LIBTORCH = LIBTORCH=$(LIBTORCH) LD_LIBRARY_PATH=$(LIBTORCH)/lib
# These build the two crates once more, for a few small calls.
TCH := --quiet --package shmem-ops --features tch \
  $(foreach crate,ops symm,--config profile.test.package.shmem-$(crate).opt-level=0)
.PHONY: example-rust test-tch

example-rust: $(VENV)/.build-tools
	$(WITH_LIBTORCH) cargo run $(TCH) --profile test --example mlp

test-tch: example-rust
	$(WITH_LIBTORCH) cargo test $(TCH) --test torch
	$(WITH_LIBTORCH) cargo clippy $(TCH) --features tch/doc-only --all-targets -- -D warnings

test-python: $(STAND_IN) $(VENV)/.test-tools system-packages
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not timely"
	$(BIN)/pytest -m timely

# Of those, the paths through torch_npu, on a stand-in for it whose device is the twin.
test-npu: $(STAND_IN) $(VENV)/.test-tools
	$(BIN)/pytest --numprocesses 2 -m npu tests/ascend

$(STAND_IN): tests/ascend/stand_in/device.cpp $(VENV)/.build-tools | twin
	$(CXX) -std=c++20 -Wall -Werror -shared -fPIC $< -o $@ -Itests/ascend/twin/include \
	  -isystem $(LIBTORCH)/include -isystem $(VENDOR)/torch_npu/include -Wl,-rpath,$(VENV)/lib \
	  -L$(LIBTORCH)/lib -L$(VENV)/lib -lc10 -ltorch_cpu -lshmem_ops_twin

# Downloads two more releases of torch, so it is not part of `make test`.
test-install: wheel
	PYTHON=$(PYTHON) tests/install.sh

# So does this, with the frameworks that we patch.
test-releases: build $(VENV)/.releases-tools
	PYTHON=$(PYTHON) tests/releases.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%-tools: requirements/%.txt | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -r $<
	touch $@

$(VENDOR)/.headers: requirements/vendor-headers.txt | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --no-compile --upgrade --target $(VENDOR) -r $<
	touch $@

# All that a build for CPUs needs of those.
$(UCX): | $(VENV)/.twin-tools
	$(BIN)/python -m pip install --no-deps --target $(VENDOR) -c requirements/vendor-headers.txt libucx-cu12

# A name for bindgen's libclang that does not depend on Python's version.
$(VENV)/lib/libclang.so: $(VENV)/.twin-tools
	ln -sf $(VENV)/lib/python*/site-packages/clang/native/libclang.so $@
	touch $@

# One pip at a time.
$(VENV)/.twin-tools: $(VENV)/.build-tools
$(VENV)/.test-tools $(VENV)/.wheel-tools: $(VENV)/.twin-tools
