# Every target builds in this one configuration: any other builds the engine again.
CONFIGURATION := --locked --release --workspace --features berthd/dynamic-backends
TARGET := $(or $(CARGO_TARGET_DIR),target)
# Where llama.cpp's server is built, for the benchmarks. The tests use its chat templates.
BERTH_PEER ?= $(abspath $(TARGET))/peer
# berthd would take it for a config key.
unexport BERTH_PEER
VENV := $(abspath $(TARGET))/venv
PEER_SERVER := $(BERTH_PEER)/build/bin/llama-server
# A GGML_ variable in cargo's own environment would reach the engine's build, so only tests get them.
run_tests_with = --config 'target."cfg(unix)".runner="$(1)"'
NO_GPU := $(call run_tests_with,env CUDA_VISIBLE_DEVICES=-1 HIP_VISIBLE_DEVICES=-1 GGML_VK_VISIBLE_DEVICES=)
export PATH := $(PATH):$(HOME)/.cargo/bin

.PHONY: build tools try test test-quick fuzz test-granite test-accuracy test-vulkan test-cuda test-cuda-calls lint cuda vulkan rocm
.PHONY: test-avx512 bench bench-kernels bench-plan bench-reuse bench-scale gpu-bundle
.PHONY: deb rpm test-package test-install

build: tools
	@# The engine's build script fails on the dangling links that its last run left.
	@[ ! -d $(TARGET)/release ] || find $(TARGET)/release -maxdepth 2 -xtype l -name 'lib*.so' -delete
	cargo build $(CONFIGURATION)

tools:
	@scripts/install-tools

cuda vulkan rocm: tools
	@scripts/build-plugin $@

deb rpm: build
	@scripts/install-tools $@
	@packaging/package $@ berth

# deb-cuda, rpm-vulkan and so on.
PLUGIN_PACKAGES := $(foreach format,deb rpm,$(format)-cuda $(format)-vulkan $(format)-rocm)
.PHONY: $(PLUGIN_PACKAGES)
$(PLUGIN_PACKAGES): format = $(firstword $(subst -, ,$@))
$(PLUGIN_PACKAGES): kind = $(lastword $(subst -, ,$@))
$(PLUGIN_PACKAGES): build
	@scripts/install-tools $(format)
	@$(if $(filter vulkan,$(kind)),scripts/install-vulkan)
	@scripts/build-plugin --portable $(kind)
	@packaging/package $(format) berth-$(kind)

try: build
	@scripts/try $(TARGET)

test: build $(BERTH_PEER)/source
	@scripts/install-tools ssh
	PEER_FOLDER=$(BERTH_PEER) cargo test $(CONFIGURATION) $(NO_GPU) --no-fail-fast

# The crates that build without llama.cpp, and whose tests do not run it.
NEED_ENGINE := berthd $(addprefix berth-,ggml kernels host experts pin worker tests bench)
test-quick:
	cargo test --locked --release --workspace $(addprefix --exclude ,$(NEED_ENGINE)) --no-fail-fast

# ARGS may hold the seconds for each target, and then one target's name.
fuzz:
	scripts/fuzz $(ARGS)

# One at a time: each takes every core.
test-granite: build
	cargo test $(CONFIGURATION) $(NO_GPU) --no-fail-fast --tests -- --ignored granite --test-threads 1 --nocapture

# Granite's divergence from F16 for other types, as in `make test-accuracy TYPES=Q5_0,IQ2_XS/IQ3_XXS`.
test-accuracy: build
	BERTH_TEST_TYPES=$(TYPES) cargo test $(CONFIGURATION) $(NO_GPU) \
		--test executor -- --ignored granite_is_as_close --nocapture

test-vulkan: build
	@scripts/install-vulkan
	@scripts/build-plugin vulkan
	cargo test $(CONFIGURATION) $(call run_tests_with,scripts/with-vulkan) --no-fail-fast \
		--test executor --test e2e -- --ignored gpu:: --skip on_a_card --test-threads 1 --nocapture

test-cuda: build cuda
	cargo test $(CONFIGURATION) $(call run_tests_with,env GGML_BACKEND_PATH=$(abspath $(TARGET))/lib/berth/libggml-cuda.so) \
		--no-fail-fast --test executor --test e2e -- --ignored gpu:: --test-threads 1 --nocapture

# The plug-in is built apart, for a card that is not here.
test-cuda-calls: build
	@scripts/test-cuda-calls $(TARGET)

test-package: deb rpm
	@scripts/install-tools vm
	cargo test $(CONFIGURATION) $(NO_GPU) --test e2e -- --ignored package:: --nocapture

test-install: tools
	@tests/package/cargo-install

# docs/performance.md lists what ARGS may hold.
bench: build $(if $(filter --no-peer,$(ARGS)),,$(PEER_SERVER))
	$(TARGET)/release/berth-bench host --peer $(PEER_SERVER) --folder $(TARGET)/bench $(ARGS)

gpu-bundle: build $(BERTH_PEER)/source
	@scripts/gpu-bundle $(TARGET) $(BERTH_PEER)/source

# The system's Python may have no pip.
$(BERTH_PEER)/source: | tools $(VENV)/installed
	PATH="$(VENV)/bin:$$PATH" scripts/fetch-peer $(BERTH_PEER)

$(PEER_SERVER): | tools $(BERTH_PEER)/source
	scripts/build-peer $(BERTH_PEER)/source $(BERTH_PEER)/build

lint: build
	cargo fmt --all --check
	cargo clippy $(CONFIGURATION) --all-targets -- -D warnings
	cargo fmt --check --manifest-path tests/fuzz/Cargo.toml
	cargo clippy --locked --release --manifest-path tests/fuzz/Cargo.toml --target-dir $(TARGET) -- -D warnings
	@scripts/install-tools lint
	grep -rlE '^#!.*(/|env )(ba)?sh$$' .ci packaging scripts tests/bench/bundle tests/package | xargs shellcheck

# The kernels' tests on an emulated processor, for a machine without AVX-512.
test-avx512: build
	scripts/run-on-avx512 $$(cargo test $(CONFIGURATION) --test reference --no-run 2>&1 | grep -o '[^(]*/deps/reference-[0-9a-f]*') \
		--nocapture --test-threads 1

bench-kernels: build
	cargo bench $(filter-out --release,$(CONFIGURATION)) --bench experts -- $(ARGS)

bench-reuse: build $(PEER_SERVER)
	PEER_FOLDER=$(BERTH_PEER) $(TARGET)/release/berth-bench reuse --peer $(PEER_SERVER) --folder $(TARGET)/bench/reuse

bench-scale: build
	$(TARGET)/release/berth-bench scale

bench-plan: build
	cargo bench $(filter-out --release,$(CONFIGURATION)) --bench plan

# The official Python clients, and the tools that check their tests.
.PHONY: test-clients lint-clients
test: test-clients
lint: lint-clients

$(VENV)/installed: tests/clients/requirements.txt
	@scripts/install-tools python
	python3 -m venv --clear $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

test-clients: build $(VENV)/installed
	CUDA_VISIBLE_DEVICES=-1 HIP_VISIBLE_DEVICES=-1 GGML_VK_VISIBLE_DEVICES= $(VENV)/bin/python -B -m pytest tests/clients

lint-clients: $(VENV)/installed
	$(VENV)/bin/ruff format --no-cache --check tests/clients
	$(VENV)/bin/ruff check --no-cache tests/clients
	cd tests/clients && $(VENV)/bin/mypy --cache-dir $(VENV)/mypy-cache .
