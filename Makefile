# `make help` lists the targets. Each one sets up .venv first, if need be.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev,cluster,recipes
CAPTURES ?= traces/captures
BASELINE ?= $(CAPTURES)/baseline.json
# The newest capture or sweep, unless TRACE names another. A sweep holds a capture for each point.
captures_in = $(patsubst %/manifest.json,%,$(wildcard $1/*/manifest.json))
TRACE ?= $(lastword $(sort $(call captures_in,$(CAPTURES)) $(patsubst %/,%,$(dir $(call captures_in,$(CAPTURES)/*)))))

BIN := $(VENV)/bin
NSYSPIPE := $(BIN)/nsyspipe
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
INSTALLED := $(VENV)/.installed
RUNNABLE := $(VENV)/.runnable
# The variable's value as one word for the shell, or an error that shows how to set it.
need = $(if $($1),'$(subst ','\'',$($1))',$(error set $1, as in: make $@ $1=$2))
option = $(if $($2),$1 $(call need,$2))
comma := ,
CAPTURE = $(NSYSPIPE) capture -o $(CAPTURES)/$$(date +%Y%m%d-%H%M%S) $(call option,--pid,PID) \
	$(call option,--batch,BATCH) $(call option,--context,CONTEXT) $(ARGS)

.PHONY: help setup demo test test-all lint benchmark doctor capture prefill sweep attribute report baseline diff floor audit bench prove-cures

help: ## list the targets; ARGS adds flags to any command
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12

$(INSTALLED): pyproject.toml hatch_build.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	@touch $@ $(RUNNABLE)

# Without the extras, which are most of the download.
$(RUNNABLE): pyproject.toml hatch_build.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

setup: $(INSTALLED) ## install into .venv

demo: $(RUNNABLE) ## attribute a capture of a real SGLang; needs no GPU
	@$(NSYSPIPE) demo

test: setup ## run the quick tests
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: setup ## run every test; those that lack a tool are skipped, and listed
	$(PYTEST) $(ARGS)

lint: setup ## ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: setup ## time nsyspipe itself beside `nsys stats`
	$(BIN)/python -m tests.benchmark.run $(ARGS)

doctor: setup ## check that a capture would work [PID]
	@$(NSYSPIPE) doctor $(call option,--pid,PID) $(ARGS)

capture: setup ## capture a live server's decode into traces/captures [PID, BATCH, CONTEXT]
	@$(CAPTURE)

prefill: CONTEXT ?= 8k
prefill: setup ## capture its prefill, and explain the time to first token [CONTEXT=8k]
	@$(CAPTURE) --phase prefill

sweep: BATCH ?= $(if $(CONTEXT),,1$(comma)8$(comma)32)
sweep: setup ## capture it at several sizes, and show what grows [BATCH=1,8,32, CONTEXT=1k,8k]
	@$(CAPTURE)

attribute: setup ## say where a step goes [TRACE]
	@$(NSYSPIPE) attribute $(call need,TRACE,trace.sqlite) $(ARGS)

report: setup ## the same, and write report.html [TRACE]
	@$(NSYSPIPE) attribute $(call need,TRACE,trace.sqlite) --html report.html $(ARGS)

baseline: setup ## keep a result for `make diff` [TRACE]
	@set -e; kept=$(call need,BASELINE,baseline.json); \
	if [ -e "$$kept" ] && ! { [ -f "$$kept" ] && grep -q '^ *"ledger": ' "$$kept"; }; then \
		echo "BASELINE would replace $$kept, which is no saved result. Name another file." >&2; exit 2; fi; \
	mkdir -p "$$(dirname "$$kept")"; new="$$kept.$$$$.partial"; trap 'rm -f "$$new"' EXIT; \
	$(NSYSPIPE) attribute $(call need,TRACE,trace.sqlite) --json $(ARGS) > "$$new"; \
	mv "$$new" "$$kept"; echo "Kept as $$kept"

diff: setup ## compare with the baseline [TRACE]
	@$(NSYSPIPE) diff $(call need,BASELINE,baseline.json) $(call need,TRACE,trace.sqlite) $(ARGS)

floor: setup ## the least time a step can take: MODEL, GPU [TP]
	@$(NSYSPIPE) floor $(call need,MODEL,config.json) --gpu $(call need,GPU,B200) $(call option,--tp,TP) $(ARGS)

audit: setup ## read the host's settings [PID]
	@$(NSYSPIPE) audit $(call option,--pid,PID) $(ARGS)

bench: setup ## time a step's parts on the GPU, into bench.json; installs PyTorch: MODEL [TP]
	@$(BIN)/python -c 'import torch' 2>/dev/null || $(BIN)/pip install --editable '.[torch]'
	@$(NSYSPIPE) bench $(call need,MODEL,config.json) $(call option,--tp,TP) -o bench.json $(ARGS)

prove-cures: ## on a GPU with tests/gpu/servers installed: misconfigure real servers, and try each first cure
	$(PYTHON) -m tests.gpu.prove_cures $(ARGS)
