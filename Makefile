# A machine's own settings, such as ERL_LIBS, EXLA_NX and HEX_OFFLINE.
-include $(HOME)/.config/exla/local.mk
export ERL_LIBS EXLA_NX HEX_OFFLINE

CACHE ?= $(or $(EXLA_CACHE_DIR),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/exla)
# Runs a command with Elixir on the PATH and Nx found, installing either if need be.
WITH := CACHE="$(CACHE)" scripts/with-toolchain
CARGO := cd native && cargo
PLUGIN = $(shell ls "$(CACHE)"/plugins/cpu-*/xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so 2>/dev/null | head -1)

.PHONY: build demo run test test-elixir test-rust bench lint lint-elixir format bindings clean

build:
	@$(WITH) mix compile

demo:
	@$(WITH) mix run examples/demo.exs

run:
	@test -n "$(SCRIPT)" || { echo "usage: make run SCRIPT=path.exs [ARGS=...]"; exit 2; }
	@$(WITH) mix run $(SCRIPT) $(ARGS)

test:
	@$(WITH) $(MAKE) --no-print-directory test-rust test-elixir

test-rust: build
	$(CARGO) test --release --locked --no-run
	export EXLA_CPU_PLUGIN="$(or $(EXLA_CPU_PLUGIN),$(PLUGIN))" TF_CPP_MIN_LOG_LEVEL=1; $(CARGO) test --release --locked --quiet

test-elixir:
	@$(WITH) mix test --warnings-as-errors $(ARGS)

BENCH_ENV := $(CACHE)/bench-env

bench: $(BENCH_ENV)/installed
	@BENCH_PYTHON="$(BENCH_ENV)/bin/python" $(WITH) mix run bench/run.exs $(ARGS)

$(BENCH_ENV)/installed: bench/requirements.txt
	python3 -m venv "$(BENCH_ENV)"
	"$(BENCH_ENV)/bin/pip" install --quiet -r $<
	touch "$@"

RUFF := $(CACHE)/ruff-0.17.8/bin/ruff

lint: $(RUFF)
	$(CARGO) fmt --all --check
	rustfmt --check --edition 2024 --config-path native examples/*.rs
	$(CARGO) clippy --release --locked --all-targets -- -D warnings
	"$(RUFF)" check --quiet . && "$(RUFF)" format --check --quiet .
	@$(WITH) $(MAKE) --no-print-directory lint-elixir

# The second command compiles the tests and runs none of them.
lint-elixir:
	mix format --check-formatted
	MIX_ENV=test mix do compile --force --warnings-as-errors + test --warnings-as-errors --exclude test --exclude doctest >/dev/null
	mix compile --force --warnings-as-errors
	mix run --no-start scripts/dialyzer.exs

$(RUFF):
	python3 -m pip install --quiet --target "$(CACHE)/ruff-0.17.8" ruff==0.17.8

# Needs `cargo install bindgen-cli`, and libclang.
bindings: build
	{ echo "// Generated from the CPU plugin wheel's pjrt_c_api.h by \`make bindings\`. Do not edit."; \
	  bindgen "$(dir $(PLUGIN))include/pjrt_c_api.h" --no-doc-comments --no-layout-tests --with-derive-default \
	    --no-prepend-enum-name --allowlist-type 'PJRT_.*' --allowlist-var 'PJRT_API_.*' \
	    --rust-edition 2024 --rust-target 1.85; } > native/exla_pjrt/src/sys/pjrt.rs

format: $(RUFF)
	"$(RUFF)" format --quiet .
	$(CARGO) fmt
	@$(WITH) mix format

clean:
	rm -rf _build dist native/target
