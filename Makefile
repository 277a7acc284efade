# A machine's own settings, such as ERL_LIBS, EXLA_NX and HEX_OFFLINE.
-include $(HOME)/.config/exla/local.mk
export ERL_LIBS EXLA_NX HEX_OFFLINE

CACHE ?= $(or $(EXLA_CACHE_DIR),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/exla)
# Runs a command with Elixir on the PATH and Nx found, installing either if need be.
WITH := CACHE="$(CACHE)" scripts/with-toolchain
CARGO := cd native && cargo
PLUGIN = $(shell ls "$(CACHE)"/plugins/cpu-*/xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so 2>/dev/null | head -1)

.PHONY: build demo run test test-elixir test-rust bench lint format bindings clean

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

format:
	$(CARGO) fmt
	@$(WITH) mix format

clean:
	rm -rf _build dist native/target
