# Every target builds in this one configuration: any other builds the engine again.
CONFIGURATION := --locked --release --workspace --features berthd/dynamic-backends
TARGET := $(or $(CARGO_TARGET_DIR),target)
export PATH := $(PATH):$(HOME)/.cargo/bin

.PHONY: build tools try test test-granite lint cuda vulkan rocm

build: tools
	@# The engine's build script fails on the dangling links that its last run left.
	@[ ! -d $(TARGET)/release ] || find $(TARGET)/release -maxdepth 2 -xtype l -name 'lib*.so' -delete
	cargo build $(CONFIGURATION)

tools:
	@scripts/install-tools

cuda vulkan rocm: tools
	@scripts/build-plugin $@

try: build
	@scripts/try $(TARGET)

test: build
	cargo test $(CONFIGURATION) --no-fail-fast

# One at a time: each takes every core.
test-granite: build
	cargo test $(CONFIGURATION) --no-fail-fast --tests -- --ignored granite --test-threads 1 --nocapture

lint: build
	cargo fmt --all --check
	cargo clippy $(CONFIGURATION) --all-targets -- -D warnings
